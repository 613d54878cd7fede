// The public C++ API. Whatever is in falchion::detail is not part of it.
#pragma once

#include "falchion/common/dtype.hpp"
#include "falchion/common/format.hpp"
#include "falchion/common/layout.hpp"
#include "falchion/common/narrow_float.hpp"
#include "falchion/common/tensor_view.hpp"
#include "falchion/error.hpp"
#include "falchion/host_tensor.hpp"
#include "falchion/operations.hpp"
#include "falchion/quantized.hpp"
#include "falchion/runtime.hpp"
#include "falchion/tensor.hpp"
#include "falchion/version.hpp"
