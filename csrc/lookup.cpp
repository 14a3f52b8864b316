#include "lookup.h"

#include "bytes.h"
#include "config.h"
#include "lease.h"
#include "match.h"

namespace devres {
namespace {

// Null, with no exception, where there is none. A frozen view refers to its cache weakly.
Ref cache_of(PyObject* resource) {
  static Finder finder;
  Ref attributes(PyObject_GenericGetDict(resource, nullptr));
  Ref cache = Ref::borrow(attributes ? finder.find(attributes, config.cache_name) : nullptr);
  if (cache && PyWeakref_CheckRefExact(cache)) cache = Ref(PyObject_CallNoArgs(cache));
  if (cache && has_type(cache, config.cache_class)) return cache;
  return PyErr_Clear(), Ref();
}

Ref shelf_by_route(PyObject* resource, Cache* cache, PyObject* where) {
  Ref route;
  if (is_plain_tensor(where)) {
    route = read(config.tensor_device, where);
    if (!route) return route;
  } else if (has_type(where, config.device_type) || PyUnicode_CheckExact(where)) {
    route = Ref::borrow(where);
  }
  PyObject* known = cache && route ? PyDict_GetItemWithError(cache->routes, route) : nullptr;
  if (known || PyErr_Occurred()) return Ref::borrow(known);
  return call(config.find_shelf, resource, where);
}

Ref shelf_of(PyObject* resource, Cache* cache, PyObject* where) {
  TensorView view;
  if (!cache || !view_tensor(where, &view)) return shelf_by_route(resource, cache, where);
  for (Shortcut& known : cache->shortcuts)
    if (known.device_type == view.device_type && known.device_index == view.device_index)
      return Ref::borrow(known.shelf);

  Ref shelf = shelf_by_route(resource, cache, where);
  if (!shelf) return shelf;
  // DLPack need not tell the devices of every backend apart.
  PyObject* index = as<Shelf>(shelf)->index;
  if (index == Py_None ? view.device_type == TensorView::kHost
                       : view.device_index == PyLong_AsLong(index)) {
    if (!cache->shortcuts.push({view.device_type, view.device_index, shelf})) return Ref();
    Py_INCREF(static_cast<PyObject*>(shelf));
  }
  return shelf;
}

// Sets `found` to the key of a cached plan. During a graph capture that is left to Python.
Verdict find_key(Shelf* shelf, PyObject* resource, const Arguments& args, Comparison how,
                 Ref& found) {
  Ref rejected;
  return scan(shelf, [&](Entry* entry) {
    if (entry->stage > Stage::Ready || entry->key == rejected) return Verdict::No;
    Ref key = Ref::borrow(entry->key);
    Match match;
    Verdict same = match.structure(key, resource, &args);
    if (same == Verdict::Yes && match.has_sources()) {
      if (shelf->is_cuda && how.check == Check::Content && !how.has_cuda_stream) {
        CurrentStream stream;
        if (!stream.read(shelf)) return Verdict::Error;
        if (stream.may_be_capturing) return Verdict::Yes;
        how.has_cuda_stream = true;
        how.cuda_stream = stream.cuda_stream;
      }
      same = match.sources(how);
    }
    (same == Verdict::Yes ? found : rejected) = std::move(key);
    return same;
  });
}

Ref make_key(PyObject* resource, PyObject* shelf, const Arguments& args) {
  Ref packed(PyTuple_New(args.count));
  if (!packed) return packed;
  for (Py_ssize_t i = 0; i < args.count; ++i) PyTuple_SetItem(packed, i, Py_NewRef(args.items[i]));
  return call(config.make_key, resource, shelf, packed);
}

PyObject* use(PyObject* resource, PyObject* const* items, Py_ssize_t count) {
  if (count == 0) {
    PyErr_SetString(PyExc_TypeError, "use() needs a tensor, a device or its name: use(x, *args).");
    return nullptr;
  }
  Ref cache = cache_of(resource);
  Ref owned_shelf = shelf_of(resource, as<Cache>(cache), items[0]);
  if (!owned_shelf) return nullptr;
  Shelf* shelf = as<Shelf>(owned_shelf);
  const Arguments args = {items + 1, count - 1};
  const bool trusts_versions = cache && as<Cache>(cache)->trusts_versions;

  // All stamps come before any content, since on a GPU each comparison waits for the stream.
  Ref key;
  Verdict found =
      trusts_versions ? find_key(shelf, resource, args, {Check::Stamp}, key) : Verdict::No;
  if (found == Verdict::No)
    found =
        find_key(shelf, resource, args, {Check::Content, trusts_versions || shelf->is_cuda}, key);
  if (found == Verdict::Error) return nullptr;
  if (!key) key = make_key(resource, owned_shelf, args);
  return key ? make_lease(shelf, key) : nullptr;
}

// Goes through `self.use`, which a subclass may have overridden to normalise arguments.
PyObject* get(PyObject* resource, PyObject* args, PyObject* keywords) {
  static PyObject* const use_name = PyUnicode_InternFromString("use");
  static PyObject* const enter_name = PyUnicode_InternFromString("__enter__");
  static PyObject* const exit_name = PyUnicode_InternFromString("__exit__");
  Ref cache = cache_of(resource);
  if (!(cache && as<Cache>(cache)->allows_get) && !call(config.check_get, resource)) return nullptr;
  Ref bound(PyObject_GetAttr(resource, use_name));
  Ref lease(bound ? PyObject_Call(bound, args, keywords) : nullptr);
  Ref plan(lease ? PyObject_CallMethodObjArgs(lease, enter_name, nullptr) : nullptr);
  if (!plan) return nullptr;
  Ref left(PyObject_CallMethodObjArgs(lease, exit_name, Py_None, Py_None, Py_None, nullptr));
  return left ? plan.release() : nullptr;
}

PyMethodDef methods[] = {
    {"use", method(use), METH_FASTCALL,
     "use($self, where, /, *args)\n--\n\n"
     "Return a lease on the plan for `args` and this resource's present state.\n\n"
     "`where` is a tensor, a device or its name. Each `with` lends a plan, built if need be. The\n"
     "lease can be kept and entered again, and always means the values that it was made with."},
    {"get", method(get), METH_VARARGS | METH_KEYWORDS,
     "get($self, where, /, *args)\n--\n\n"
     "Return the plan itself, for a shareable resource without `destroy` or `update`."},
    {},
};

}  // namespace

bool add_lookup_type(PyObject* module) {
  PyType_Slot slots[] = {slot(Py_tp_methods, methods), {}};
  return add_type(module, "devres._native.Lookup", 0, Py_TPFLAGS_BASETYPE, slots);
}

}  // namespace devres
