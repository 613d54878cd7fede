#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace falchion {

/// What every Falchion function throws. A wrong argument is reported before anything is written.
class Error : public std::runtime_error {
 public:
  enum class Kind : std::uint8_t {
    kValue,    ///< a shape, device, name or number breaks a rule
    kType,     ///< a tensor has a type that the operation does not take
    kRuntime,  ///< the driver, the compiler or the GPU is missing or has failed
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace falchion
