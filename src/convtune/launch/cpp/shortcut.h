// A Python function that runs a known call of one of convtune's operators. torch.ops takes longer to
// read eighteen arguments than a launch takes. Whatever is new, unusual or fails gets None, and is
// then left to the operator, so nothing is raised from here.

#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/record_function.h>
#include <c10/util/python_stub.h>

#include "operators.h"

// From Python's stable ABI, whose headers need not be installed.
extern "C" {
extern PyObject _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct;
extern PyObject PyFloat_Type, PyList_Type, PyLong_Type, PyTuple_Type, PyUnicode_Type;
struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject*, PyObject*);
  int flags;
  const char* doc;
};
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
void PyErr_Clear();
PyObject* PyErr_Occurred();
void PyEval_RestoreThread(void*);
void* PyEval_SaveThread();
double PyFloat_AsDouble(PyObject*);
long long PyLong_AsLongLong(PyObject*);
PyObject* PyLong_FromVoidPtr(const void*);
PyObject* PyObject_GetAttr(PyObject*, PyObject*);
PyObject* PyObject_Type(PyObject*);
PyObject* PySequence_GetItem(PyObject*, ssize_t);
ssize_t PySequence_Size(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, ssize_t);
PyObject* PyTuple_New(ssize_t);
int PyTuple_SetItem(PyObject*, ssize_t, PyObject*);
const char* PyUnicode_AsUTF8AndSize(PyObject*, ssize_t*);
PyObject* PyUnicode_InternFromString(const char*);
void Py_DecRef(PyObject*);
void Py_IncRef(PyObject*);
}

namespace convtune::shortcut {

struct Release {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

PyObject *tensor_type, *parameter_type, *impl_attribute;
PyObject* (*wrap)(const at::TensorBase&);

PyObject* none() {
  Py_IncRef(&_Py_NoneStruct);
  return &_Py_NoneStruct;
}

// Any other key stands for something that the dispatcher has to see to.
bool is_ordinary(c10::DispatchKeySet keys) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet ordinary({Key::CPU, Key::CUDA, Key::AutogradCPU, Key::AutogradCUDA,
                                          Key::AutocastCPU, Key::AutocastCUDA, Key::ADInplaceOrView,
                                          Key::BackendSelect});
  return !(keys.raw_repr() & ~ordinary.raw_repr());
}

bool push_tensor(PyObject* given, torch::jit::Stack& stack) {
  const Owned impl_address(PyObject_GetAttr(given, impl_attribute));
  if (!impl_address) return false;
  auto* impl = reinterpret_cast<c10::TensorImpl*>(PyLong_AsLongLong(impl_address.get()));
  if (!is_ordinary(impl->key_set())) return false;
  if (c10::GradMode::is_enabled() && impl->requires_grad()) return false;
  stack.emplace_back(
      Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl)));
  return true;
}

bool push_list(PyObject* given, torch::jit::Stack& stack) {
  c10::List<Word> numbers;
  numbers.reserve(3);
  for (ssize_t i = 0, count = PySequence_Size(given); i < count; ++i) {
    const Owned item(PySequence_GetItem(given, i));
    if (!item || Owned(PyObject_Type(item.get())).get() != &PyLong_Type) return false;
    numbers.push_back(PyLong_AsLongLong(item.get()));
  }
  stack.emplace_back(std::move(numbers));
  return true;
}

bool push(char kind, PyObject* given, torch::jit::Stack& stack) {
  const auto put = [&](IValue value) {
    stack.push_back(std::move(value));
    return true;
  };
  if (given == &_Py_NoneStruct && kind == 'B') return put(false);
  if (given == &_Py_NoneStruct) return (kind == 'T' || kind == 'S') && put({});
  const PyObject* type = Owned(PyObject_Type(given)).get();
  switch (kind) {
    case 't':
    case 'T':
      return (type == tensor_type || type == parameter_type) && push_tensor(given, stack);
    case 'f':
    case 'n':
      return (type == &PyFloat_Type || type == &PyLong_Type) && put(PyFloat_AsDouble(given));
    case 'i':
      return type == &PyLong_Type && put(Word(PyLong_AsLongLong(given)));
    case 'b':
    case 'B':
      return (given == &_Py_TrueStruct || given == &_Py_FalseStruct) &&
             put(given == &_Py_TrueStruct);
    case 'l':
      return (type == &PyList_Type || type == &PyTuple_Type) && push_list(given, stack);
    default:
      ssize_t size = 0;
      const char* text = type == &PyUnicode_Type ? PyUnicode_AsUTF8AndSize(given, &size) : nullptr;
      return text && put(std::string(text, size));
  }
}

Results known_results(const Operator& op, PyObject* arguments) {
  if (!is_ordinary(c10::impl::tls_local_dispatch_key_set().included_) ||
      at::impl::torch_function_mode_enabled() || at::hasCallbacks()) {
    return {};
  }
  const ssize_t count = PySequence_Size(arguments);
  if (count > op.kinds.size()) return {};
  torch::jit::Stack stack;
  stack.reserve(op.kinds.size());
  for (ssize_t i = 0; i < op.kinds.size(); ++i) {
    PyObject* given = i < count ? PyTuple_GetItem(arguments, i) : &_Py_NoneStruct;
    if (!given || !push(op.kinds[i], given, stack) || PyErr_Occurred()) return {};
  }
  const auto entry = table.find(signature_of(op, stack));
  if (!entry) return {};
  const std::unique_ptr<void, void (*)(void*)> without_gil(PyEval_SaveThread(),
                                                           PyEval_RestoreThread);
  return follow(op, *entry, stack);
}

// One tensor, or a tuple of several. Null if Python is out of memory.
PyObject* to_python(const Results& results) {
  if (results.size() == 1) return wrap(results[0]);
  Owned tuple(PyTuple_New(results.size()));
  for (size_t i = 0; tuple && i < results.size(); ++i) {
    PyObject* item = wrap(results[i]);
    if (!item || PyTuple_SetItem(tuple.get(), i, item)) return nullptr;
  }
  return tuple.release();
}

PyObject* answer(PyObject* op_address, PyObject* arguments) {
  const auto& op = *reinterpret_cast<const Operator*>(PyLong_AsLongLong(op_address));
  try {
    if (const Results out = known_results(op, arguments); !out.empty()) return to_python(out);
  } catch (const std::exception&) {
    // The operator meets the same trouble, and reports it as PyTorch does.
  }
  PyErr_Clear();
  return none();
}

constexpr int ONE_ARGUMENT = 8;  // METH_O
PyMethodDef definition = {"shortcut", answer, ONE_ARGUMENT, nullptr};

}  // namespace convtune::shortcut
