include("${CMAKE_CURRENT_LIST_DIR}/falchion-targets.cmake")
