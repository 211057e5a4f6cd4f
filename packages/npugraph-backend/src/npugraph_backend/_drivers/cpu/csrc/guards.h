// The quick check of `Guards` in _capture/guards.py, at a fraction of its cost in Python.
#pragma once

#include <pybind11/pybind11.h>

#include <map>
#include <unordered_map>
#include <utility>
#include <vector>

namespace npugraph {

class GuardCheck {
  using Object = pybind11::object;
  using List = const pybind11::list&;
  struct Row {
    Object owner, key, value;
    Py_ssize_t number;  // A size, or where in its dict an entry was.
  };

 public:
  GuardCheck(Object absent, List entries, List attributes, List sequences, List sizes, List classes,
             List computed)
      : absent_(std::move(absent)),
        entries_(rows(entries)),
        attributes_(rows(attributes)),
        sequences_(rows(sequences)),
        sizes_(rows(sizes)),
        classes_(rows(classes)),
        computed_(computed) {
    for (Row& row : sizes_) row.number = row.value.cast<Py_ssize_t>();
    std::map<PyObject*, std::unordered_map<PyObject*, Py_ssize_t>> positions;
    for (Row& row : entries_) {
      auto [known, is_new] = positions.try_emplace(row.owner.ptr());
      PyObject* key;
      for (Py_ssize_t at = 0, next = 0; is_new && PyDict_Next(known->first, &next, &key, nullptr);) {
        known->second[key] = std::exchange(at, next);
      }
      row.number = known->second[row.key.ptr()];
    }
  }

  bool operator()() const {
    for (const Row& row : entries_) {
      // To look where it was is quicker than to look it up.
      PyObject *key, *found;
      Py_ssize_t position = row.number;
      if (!PyDict_Next(row.owner.ptr(), &position, &key, &found) || key != row.key.ptr()) {
        found = PyDict_GetItem(row.owner.ptr(), row.key.ptr());
      }
      if ((found ? found : absent_.ptr()) != row.value.ptr()) return false;
    }
    for (const Row& row : sizes_) {
      if (size_of(row.owner.ptr()) != row.number) return false;
    }
    for (const Row& row : classes_) {
      if ((PyObject*)Py_TYPE(row.owner.ptr()) != row.value.ptr()) return false;
    }
    for (const Row& row : sequences_) {
      if (!has_items(row.owner.ptr(), row.value.ptr())) return false;
    }
    for (const Row& row : attributes_) {
      PyObject* found = PyObject_GenericGetAttr(row.owner.ptr(), row.key.ptr());
      if (!found) PyErr_Clear();
      Py_XDECREF(found);
      if (found != row.value.ptr()) return false;
    }
    for (pybind11::handle holds : computed_) {
      if (!holds().cast<bool>()) return false;
    }
    return true;
  }

 private:
  static std::vector<Row> rows(List table) {
    std::vector<Row> all;
    for (pybind11::handle item : table) {
      auto row = item.cast<pybind11::tuple>();
      all.push_back({row[0], row[1], row[2], 0});
    }
    return all;
  }

  static Py_ssize_t size_of(PyObject* owner) {
    if (PyDict_Check(owner)) return PyDict_GET_SIZE(owner);
    return PyList_Check(owner) ? PyList_GET_SIZE(owner) : PySet_GET_SIZE(owner);
  }

  // Whether a list's items, or a dict's keys, are those of the tuple.
  static bool has_items(PyObject* owner, PyObject* tuple) {
    if (size_of(owner) != PyTuple_GET_SIZE(tuple)) return false;
    PyObject* item;
    for (Py_ssize_t i = 0, position = 0; i < PyTuple_GET_SIZE(tuple); ++i) {
      if (PyDict_Check(owner)) PyDict_Next(owner, &position, &item, nullptr);
      else item = PyList_GET_ITEM(owner, i);
      if (item != PyTuple_GET_ITEM(tuple, i)) return false;
    }
    return true;
  }

  Object absent_;
  std::vector<Row> entries_, attributes_, sequences_, sizes_, classes_;
  pybind11::list computed_;
};

}  // namespace npugraph
