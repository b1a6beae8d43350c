# The same sources become two libraries. A source has one language in a folder, hence two folders.
file(GLOB tile_sources CONFIGURE_DEPENDS *.cu)

if(TORCH_CK_CUDA_ARCHITECTURES)
  add_subdirectory(cuda)
endif()
if(TORCH_CK_HIP_ARCHITECTURES)
  add_subdirectory(hip)
endif()
