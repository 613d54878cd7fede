# Installs what find_package(falchion) reads, as the component "cpp".
include(CMakePackageConfigHelpers)

set(component COMPONENT cpp)
if(FALCHION_PYTHON)
  # A wheel takes whatever is installed by default.
  list(APPEND component EXCLUDE_FROM_ALL)
endif()
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/falchion")

install(TARGETS falchion EXPORT falchion-targets ARCHIVE ${component} INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/falchion TYPE INCLUDE ${component})
install(FILES "${highway}/LICENSE-BSD3" DESTINATION "${CMAKE_INSTALL_DOCDIR}/licenses" RENAME highway.txt ${component})
install(EXPORT falchion-targets NAMESPACE falchion:: DESTINATION "${package_dir}" ${component})

write_basic_package_version_file(falchion-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/falchion-config.cmake "${PROJECT_BINARY_DIR}/falchion-config-version.cmake"
        DESTINATION "${package_dir}" ${component})
