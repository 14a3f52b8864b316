// Lets devres.parallel pass over large plain data when it searches a module for references.
#pragma once

#include "capi.h"

namespace devres {

// sift(items, atoms): those of a list's or tuple's items that are not plain. Plain are classes,
// instances of exactly one of the tuple `atoms`, and built-in containers of plain things.
PyObject* sift(PyObject*, PyObject* args);

}  // namespace devres
