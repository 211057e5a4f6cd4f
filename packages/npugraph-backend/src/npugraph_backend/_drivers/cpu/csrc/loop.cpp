// Runs the tape that plan.py lays out. Of torch it needs tensors, storages and the boxed call.
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/stable/c/shim.h>

#include "guards.h"
#include "kernels.h"

namespace py = pybind11;

namespace npugraph {
namespace {

using Sizes = std::vector<int64_t>;

template <typename T, typename Read>
std::vector<T> read_all(py::handle items, const Read& read) {
  std::vector<T> all;
  for (py::handle item : items) all.push_back(read(item));
  return all;
}

template <typename T>
std::vector<T> read_all(py::handle items) {
  return read_all<T>(items, [](py::handle item) { return T(item); });
}

int64_t integer(py::handle value) { return value.cast<int64_t>(); }
Sizes integers(py::handle items) { return read_all<int64_t>(items, integer); }
py::object owned(py::handle value) { return py::reinterpret_borrow<py::object>(value); }
at::ScalarType dtype_of(py::handle value) {
  return reinterpret_cast<THPDtype*>(value.ptr())->scalar_type;
}

c10::Storage allocate(size_t bytes) {
  return c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), true);
}

// A block of memory during one call.
struct Slot {
  c10::Storage storage;
  char* data = nullptr;

  Slot() = default;
  explicit Slot(c10::Storage all) : storage(std::move(all)), data((char*)storage.data()) {}
  Slot(const at::Tensor& tensor, bool written) : storage(tensor.storage()) {
    // Asking for mutable data ends a copy-on-write.
    data = (char*)(written ? storage.mutable_data() : storage.data());
    data += tensor.storage_offset() * tensor.itemsize();
  }
};
using Slots = c10::SmallVector<Slot, 64>;

struct View {
  int64_t slot = -1, offset = 0;  // No slot stands for None. The offset is in bytes.
  at::ScalarType dtype = at::kFloat;
  Sizes sizes, strides;

  View() = default;
  explicit View(py::handle view) {
    if (view.is_none()) return;
    slot = integer(view.attr("buffer"));
    offset = integer(view.attr("offset"));
    dtype = dtype_of(view.attr("dtype"));
    sizes = integers(view.attr("shape"));
    strides = integers(view.attr("strides"));
  }

  bool fits(const at::Tensor& tensor) const {
    return tensor.scalar_type() == dtype && tensor.sizes() == sizes && tensor.strides() == strides;
  }

  at::Tensor tensor(const Slots& slots) const {
    if (slot < 0) return {};
    const Slot& memory = slots[slot];
    auto result = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(memory.storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
        c10::scalarTypeToTypeMeta(dtype));
    int64_t bytes = memory.data - (const char*)memory.storage.data() + offset;
    result.unsafeGetTensorImpl()->set_sizes_and_strides(
        c10::IntArrayRef(sizes), c10::IntArrayRef(strides), bytes / int64_t(result.itemsize()));
    return result;
  }
};

c10::IValue number(py::handle value) {
  if (PyBool_Check(value.ptr())) return value.cast<bool>();
  if (PyLong_Check(value.ptr())) return integer(value);
  if (PyFloat_Check(value.ptr())) return value.cast<double>();
  return c10::complex<double>(PyComplex_RealAsDouble(value.ptr()),
                              PyComplex_ImagAsDouble(value.ptr()));
}

template <typename T>
c10::IValue list_of(py::handle items) {
  c10::List<T> list;
  for (py::handle item : items) list.push_back(number(item).to<T>());
  return list;
}

// An argument of a boxed call, from the pair that boxing.py makes.
struct Argument {
  enum { kFixed, kTensor, kTensors, kOptionalTensors } kind = kFixed;
  c10::IValue fixed;
  std::vector<View> views;

  explicit Argument(py::handle pair) {
    std::string tag = py::str(pair[py::int_(0)]);
    py::object value = pair[py::int_(1)];
    if (tag == "tensor") kind = kTensor, views.emplace_back(value);
    else if (tag == "tensors") kind = kTensors, views = read_all<View>(value);
    else if (tag == "optional tensors") kind = kOptionalTensors, views = read_all<View>(value);
    else if (tag == "number") fixed = number(value);
    else if (tag == "ints") fixed = list_of<int64_t>(value);
    else if (tag == "floats") fixed = list_of<double>(value);
    else if (tag == "bools") fixed = list_of<bool>(value);
    else if (tag == "numbers") fixed = list_of<at::Scalar>(value);
    else if (tag == "string") fixed = value.cast<std::string>();
    else if (tag == "dtype") fixed = dtype_of(value);
    else if (tag == "cpu") fixed = c10::Device(c10::kCPU);
    else if (tag == "wrapped number") {
      at::Tensor wrapped = c10::scalar_to_tensor(number(value).toScalar());
      wrapped.unsafeGetTensorImpl()->set_wrapped_number(true);
      fixed = wrapped;
    } else TORCH_CHECK(tag == "none", "unknown kind of argument: ", tag);
  }

  c10::IValue value(const Slots& slots) const {
    if (kind == kFixed) return fixed;
    if (kind == kTensor) return views[0].tensor(slots);
    if (kind == kTensors) {
      c10::List<at::Tensor> list;
      for (const View& view : views) list.push_back(view.tensor(slots));
      return list;
    }
    c10::List<std::optional<at::Tensor>> list;
    for (const View& view : views) {
      list.push_back(view.slot < 0 ? std::nullopt : std::optional(view.tensor(slots)));
    }
    return list;
  }
};

struct Step {
  Sizes fresh, fresh_bytes, release;
  // Either a kernel of ours...
  Kernel kernel = nullptr;
  std::vector<std::pair<int64_t, int64_t>> addresses;
  Sizes ints;
  std::vector<float> floats;
  // ...or an operator of torch's, some of whose results become slots.
  std::optional<c10::OperatorHandle> op;
  std::vector<Argument> arguments;
  std::vector<View> results;

  explicit Step(py::handle step)
      : fresh(integers(step.attr("fresh"))),
        fresh_bytes(integers(step.attr("fresh_bytes"))),
        release(integers(step.attr("release"))) {
    py::object call = step.attr("call");
    if (py::hasattr(call, "kernel")) {
      kernel = find_kernel(py::str(call.attr("kernel")));
      for (const View& view : read_all<View>(call.attr("operands"))) {
        addresses.emplace_back(view.slot, view.offset);
      }
      TORCH_CHECK(kernel && addresses.size() <= kMaxOperands, "no such kernel");
      ints = integers(call.attr("ints"));
      floats = read_all<float>(call.attr("floats"), [](py::handle x) { return x.cast<double>(); });
    } else {
      std::string name = py::str(call.attr("name")), overload = py::str(call.attr("overload"));
      op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
      arguments = read_all<Argument>(call.attr("arguments"));
      results = read_all<View>(call.attr("results"));
    }
  }

  void run(Slots& slots, torch::jit::Stack& stack) const {
    for (size_t i = 0; i < fresh.size(); ++i) slots[fresh[i]] = Slot(allocate(fresh_bytes[i]));
    if (kernel) {
      char* pointers[kMaxOperands];
      char** next = pointers;
      for (auto [slot, offset] : addresses) *next++ = slot < 0 ? nullptr : slots[slot].data + offset;
      kernel(pointers, ints.data(), floats.data());
    } else {
      for (const Argument& argument : arguments) stack.push_back(argument.value(slots));
      op->callBoxed(stack);
      size_t next = 0;
      for (const c10::IValue& result : stack) {
        if (!result.isList()) adopt(next++, result, slots);
        else for (const c10::IValue& item : result.toListRef()) adopt(next++, item, slots);
      }
      TORCH_CHECK(next >= results.size(), op->operator_name(), " gave fewer results than recorded");
      stack.clear();
    }
    for (int64_t slot : release) slots[slot] = Slot();
  }

  void adopt(size_t index, const c10::IValue& result, Slots& slots) const {
    if (index >= results.size() || results[index].slot < 0) return;
    const View& view = results[index];
    at::Tensor tensor = result.toTensor();
    if (!view.fits(tensor)) {
      TORCH_CHECK(tensor.sizes() == view.sizes && tensor.scalar_type() == view.dtype,
                  op->operator_name(), " gave ", tensor.scalar_type(), tensor.sizes(), ", but ",
                  view.dtype, c10::IntArrayRef(view.sizes), " was recorded");
      tensor = tensor.new_empty_strided(view.sizes, view.strides).copy_(tensor);
    }
    slots[view.slot] = Slot(tensor, true);
  }
};

struct Input {
  View view;
  py::object value;  // What an input that is no tensor must equal.
  int64_t storage_offset;  // Negative for any.
  int64_t bytes;  // From its first element to the end of its last.
  int64_t alignment, remainder;
  bool written;

  explicit Input(py::handle input)
      : view(input.attr("view")),
        value(input.attr("value")),
        storage_offset(integer(input.attr("storage_offset"))),
        bytes(integer(input.attr("nbytes"))),
        alignment(integer(input.attr("alignment"))),
        remainder(integer(input.attr("remainder"))),
        written(input.attr("written").cast<bool>()) {}

  bool accepts(PyObject* object) const {
    if (view.slot < 0) {
      if (object == value.ptr()) return true;
      if (Py_TYPE(object) != Py_TYPE(value.ptr())) return false;
      // By text, 0.0 is not -0.0 and NaN is NaN.
      return PyFloat_Check(object) ? py::repr(object).equal(py::repr(value)) : value.equal(py::handle(object));
    }
    if (!THPVariable_CheckExact(object)) return false;
    const at::Tensor& tensor = THPVariable_Unpack(object);
    static const c10::DispatchKeySet plain = c10::DispatchKeySet(
        {c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU, c10::DispatchKey::ADInplaceOrView,
         c10::DispatchKey::AutocastCPU});
    return (tensor.key_set() | plain) == plain && view.fits(tensor) &&
           (storage_offset < 0 || tensor.storage_offset() == storage_offset) &&
           (alignment == 1 || tensor.storage_offset() * tensor.itemsize() % alignment == remainder) &&
           // A storage can be resized to nothing under its tensor, as sharded training does.
           (tensor.storage().nbytes() > 0 || tensor.numel() == 0);
  }
};

struct Output {
  View view;
  py::object value;
  int64_t same_as_input, same_as_output, alias_of;

  explicit Output(py::handle output)
      : view(output.attr("view")),
        value(output.attr("value")),
        same_as_input(integer(output.attr("same_as_input"))),
        same_as_output(integer(output.attr("same_as_output"))),
        alias_of(integer(output.attr("alias_of"))) {}
};

// Autograd must notice when a saved tensor is changed through another in the same memory.
void share_version(const at::Tensor& tensor, const py::object& other) {
  const at::Tensor& base = THPVariable_Unpack(other.ptr());
  if (base.is_inference() || tensor.is_inference()) return;
  tensor.unsafeGetTensorImpl()->set_version_counter(base.unsafeGetTensorImpl()->version_counter());
}

// All tapes share these: one for each call that is in progress at once. The GIL guards the list.
std::vector<c10::Storage>& idle_arenas() {
  static auto* arenas = new std::vector<c10::Storage>();
  return *arenas;
}

struct Arena {
  c10::Storage storage;

  explicit Arena(size_t bytes) {
    if (!idle_arenas().empty()) {
      storage = std::move(idle_arenas().back());
      idle_arenas().pop_back();
    }
    if (!storage || storage.nbytes() < bytes) storage = allocate(bytes);
  }
  ~Arena() { idle_arenas().push_back(std::move(storage)); }
};

// The slots are the inputs, the captured tensors, the arena, the constants, and then the rest.
class Tape {
 public:
  explicit Tape(py::handle plan)
      : inputs_(read_all<Input>(plan.attr("inputs"))),
        outputs_(read_all<Output>(plan.attr("outputs"))),
        captured_(read_all<py::object>(plan.attr("captured"), owned)),
        steps_(read_all<Step>(plan.attr("steps"))),
        overlaps_(integers(plan.attr("overlaps"))),
        constants_(THPVariable_Unpack(plan.attr("constants").ptr()).storage()),
        slot_count_(integer(plan.attr("slots"))),
        arena_bytes_(integer(plan.attr("arena_bytes"))) {
    if (std::none_of(inputs_.begin(), inputs_.end(), std::mem_fn(&Input::written))) return;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (inputs_[i].bytes) by_address_.push_back(i);
    }
  }

  // Returns None, and leaves `args` alone, if they are not what was recorded.
  py::object replay(const py::list& args) const {
    HANDLE_TH_ERRORS
    const size_t given = args.size(), count = inputs_.size();
    if (given + captured_.size() != count) return py::none();
    auto input = [&](size_t i) {
      return i < given ? PyList_GET_ITEM(args.ptr(), i) : captured_[i - given].ptr();
    };
    for (size_t i = 0; i < count; ++i) {
      if (!inputs_[i].accepts(input(i))) return py::none();
    }
    if (overlaps(input) != overlaps_) return py::none();

    Arena arena(arena_bytes_);
    Slots slots(slot_count_);
    for (size_t i = 0; i < count; ++i) {
      if (inputs_[i].view.slot < 0) continue;
      const at::Tensor& tensor = THPVariable_Unpack(input(i));
      if (inputs_[i].written) tensor.unsafeGetTensorImpl()->bump_version();
      slots[i] = Slot(tensor, inputs_[i].written);
    }
    slots[count] = Slot(arena.storage);
    slots[count + 1] = Slot(constants_);

    // Inputs that outputs refer to wait in their places. Each other is freed after its last use.
    py::list results(outputs_.size());
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const Output& output = outputs_[i];
      int64_t source = output.same_as_input >= 0 ? output.same_as_input : output.view.slot;
      bool is_input = source >= 0 && size_t(source) < count;
      results[i] = py::handle(is_input ? input(source) : output.value.ptr());
    }
    PyList_SetSlice(args.ptr(), 0, given, nullptr);
    run(slots);

    for (size_t i = 0; i < outputs_.size(); ++i) {
      const Output& output = outputs_[i];
      if (output.same_as_output >= 0) results[i] = results[output.same_as_output];
      if (output.view.slot < 0) continue;
      at::Tensor tensor = output.view.tensor(slots);
      if (size_t(output.view.slot) < count) share_version(tensor, results[i]);
      else if (output.alias_of >= 0) share_version(tensor, results[output.alias_of]);
      results[i] = py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(tensor)));
    }
    return std::move(results);
    END_HANDLE_TH_ERRORS_PYBIND
  }

 private:
  // As `_overlaps` in plan.py. Only torch's operators refuse an overlap, so each must be recorded.
  template <typename Get>
  Sizes overlaps(const Get& input) const {
    if (by_address_.empty()) return {};
    c10::SmallVector<int64_t, 64> starts(inputs_.size());
    for (int64_t i : by_address_) starts[i] = int64_t(THPVariable_Unpack(input(i)).const_data_ptr());
    // Most inputs stay where they are, so the order of the last call needs few moves.
    auto lower = [&](int64_t a, int64_t b) { return starts[a] < starts[b]; };
    const auto begin = by_address_.begin(), end = by_address_.end();
    for (auto at = begin + 1; at < end; ++at) {
      if (lower(at[0], at[-1])) std::rotate(std::upper_bound(begin, at, *at, lower), at, at + 1);
    }
    std::vector<std::array<int64_t, 3>> found;
    for (auto at = begin; at < end; ++at) {
      for (auto next = at + 1; next < end; ++next) {
        const int64_t distance = starts[*next] - starts[*at];
        if (distance >= inputs_[*at].bytes) break;
        if (inputs_[*at].written) found.push_back({*at, *next, distance});
        if (inputs_[*next].written) found.push_back({*next, *at, -distance});
      }
    }
    std::sort(found.begin(), found.end());
    Sizes flat;
    for (const auto& overlap : found) flat.insert(flat.end(), overlap.begin(), overlap.end());
    return flat;
  }

  void run(Slots& slots) const {
    py::gil_scoped_release no_gil;
    c10::AutoGradMode no_grad(false);
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    at::AutoDispatchBelowADInplaceOrView no_autograd;
    torch::jit::Stack stack;
    for (const Step& step : steps_) step.run(slots, stack);
  }

  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  std::vector<py::object> captured_;
  std::vector<Step> steps_;
  Sizes overlaps_;
  mutable Sizes by_address_;  // The inputs that have memory, if any is written. The GIL guards it.
  c10::Storage constants_;
  size_t slot_count_, arena_bytes_;
};

}  // namespace

// `at::parallel_for` is inline, and would run on one thread unless this were built with OpenMP.
void parallel_for(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*), void* context) {
  TORCH_CHECK(torch_parallel_for(0, count, grain, body, context) == AOTI_TORCH_SUCCESS,
              "a kernel ran out of memory");
}

}  // namespace npugraph

PYBIND11_MODULE(npugraph_loop, module) {
  using namespace npugraph;
  py::class_<Tape>(module, "Tape", py::module_local())
      .def(py::init<py::handle>())
      .def("replay", &Tape::replay);
  module.def("free_arenas", [] { idle_arenas().clear(); });
  using List = py::list;
  py::class_<GuardCheck>(module, "GuardCheck", py::module_local())
      .def(py::init<py::object, List, List, List, List, List, List>())
      .def("__call__", &GuardCheck::operator());
}
