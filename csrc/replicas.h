// The steps of replication that are taken once for every module and device.
#pragma once

#include "capi.h"

namespace devres {

// shallow_copies(cls, attributes, count): instances made as `object.__new__` makes them, each with
// its own copy of that dict as `__dict__`.
PyObject* shallow_copies(PyObject*, PyObject* args);

// put_copies(replicas, copies, entries, names, mirror): gives each replica one dict, under all of
// `names`, that holds for each of `entries` what the replica's `copies` has for its id, or None.
// If `mirror` is not None, it is the dict's class; the dict's `replica` is then a weak reference to
// the replica, and its items become the replica's attributes too.
PyObject* put_copies(PyObject*, PyObject* args);

// without_plain(attributes, atoms, container, names): a copy of that dict, less those names, the
// values whose type is in `atoms`, and empty values of type `container`.
PyObject* without_plain(PyObject*, PyObject* args);

}  // namespace devres
