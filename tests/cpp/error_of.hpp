#pragma once

#include <string>

#include "falchion/error.hpp"

namespace falchion {

/// The message of the Error that `call` throws.
template <class Call>
std::string error_of(const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace falchion
