// `use` and `get`: the base class that DeviceResource inherits them from.
#pragma once

#include "capi.h"

namespace devres {

bool add_lookup_type(PyObject* module);

}  // namespace devres
