// Exposes the CPU's training kernels to Python.
#pragma once

#include <pybind11/pybind11.h>

namespace gcdm::binding {

void bind_training(pybind11::module_& module);

}  // namespace gcdm::binding
