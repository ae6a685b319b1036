add_library(mfuse_roofline OBJECT c_api.cpp flops.cpp gpus.cpp)
