// Errors are exceptions inside the library and become a status at the C boundary.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

#include "mfuse/kernels.h"

namespace mfuse::kernels {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Call inside a catch block: stores the message for mfuse_last_error.
mfuse_status status_of_current_exception() noexcept;

template <class Args, class Body>
mfuse_status guarded(const Args* args, Body body) noexcept {
  try {
    require(args != nullptr, "args is null");
    require(args->size > 0 && args->size <= std::int64_t{sizeof(Args)} && args->size % 8 == 0,
            "args->size is not the size of the argument struct");
    Args whole{};  // the fields that the caller's header lacked are absent
    std::memcpy(&whole, args, args->size);
    body(whole);
    return MFUSE_OK;
  } catch (...) {
    return status_of_current_exception();
  }
}

}  // namespace mfuse::kernels
