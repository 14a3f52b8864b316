// The context manager that `use` returns.
#pragma once

#include "cache.h"

namespace devres {

bool add_lease_type(PyObject* module);

PyObject* make_lease(Shelf* shelf, PyObject* key);

}  // namespace devres
