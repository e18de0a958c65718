// Exposes the compiled network to gcdm_fast.inference.native.
#pragma once

#include <pybind11/pybind11.h>

namespace gcdm::binding {

void bind_network(pybind11::module_& module);

}  // namespace gcdm::binding
