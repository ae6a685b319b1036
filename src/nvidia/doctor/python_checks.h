#pragma once

#include <string>
#include <vector>

#include "nvidia/doctor/check.h"

namespace mfuse::nvidia::doctor {

// Asks `python`, a path or a name on the PATH, about itself, the mfuse package, torch and transformers.
std::vector<Check> check_python(const std::string& python);

}  // namespace mfuse::nvidia::doctor
