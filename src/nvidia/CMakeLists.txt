mfuse_add_part(nvidia)
target_link_libraries(mfuse_nvidia PUBLIC mfuse_counters mfuse_counter_headers PRIVATE mfuse_roofline ${CMAKE_DL_LIBS})
