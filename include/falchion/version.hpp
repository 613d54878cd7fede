// The one source of Falchion's version: CMake, the wheel and falchion.__version__ all take it from here.
#pragma once

// NOLINTBEGIN(modernize-macro-to-enum): these are for #if
#define FALCHION_VERSION_MAJOR 0
#define FALCHION_VERSION_MINOR 2
#define FALCHION_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)

#define FALCHION_DETAIL_QUOTE(major, minor, patch) #major "." #minor "." #patch
#define FALCHION_DETAIL_EXPAND(major, minor, patch) FALCHION_DETAIL_QUOTE(major, minor, patch)
#define FALCHION_VERSION_STRING \
  FALCHION_DETAIL_EXPAND(FALCHION_VERSION_MAJOR, FALCHION_VERSION_MINOR, FALCHION_VERSION_PATCH)
