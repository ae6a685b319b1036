mfuse_add_part(run)
target_link_libraries(mfuse_run PUBLIC mfuse_report)
