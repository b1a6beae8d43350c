file(GLOB planners CONFIGURE_DEPENDS *.cpp)
add_library(ck_core STATIC ${planners})
