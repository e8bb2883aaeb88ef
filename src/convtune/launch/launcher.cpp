// The hot path: stands in for aten::convolution and aten::convolution_backward.
//
// A call is looked up by everything that can change its plan. A known one is launched from here.
// Any other goes to Python, which answers it and may hand back a route for the next time. So does
// a call whose route fails: every fallback lives in Python.

#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/convolution_backward_native.h>
#include <ATen/ops/convolution_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace {

using at::IntArrayRef;
using at::Tensor;
using Word = int64_t;
using Words = std::vector<Word>;

// Programs: launch/program.py writes them.

enum Slot { CONSTANT, FRAME, A, B, OUT, BIAS, WORKSPACE, STREAM, SIDE, SCALE, SIDE_SCALE, SLOTS };
constexpr int MAX_ARGUMENTS = 24;
constexpr Word FRAME_ALIGNMENT = 64;

// The caller cleans up in Linux's calling conventions, so surplus arguments do no harm.
template <size_t... Index>
int call(Word function, const Word* arguments, std::index_sequence<Index...>) {
  return reinterpret_cast<int (*)(decltype(Word(Index))...)>(function)(arguments[Index]...);
}

struct Outcome {
  Word call = 0;
  Word status = 0;
};

std::array<std::mutex, 64> device_locks;

Outcome execute(const Word* program, Word device, std::array<Word, SLOTS> slots) {
  const Word frame_size = *program++, calls = *program++;
  c10::SmallVector<Word, 512> memory;
  memory.resize_for_overwrite(frame_size + FRAME_ALIGNMENT / sizeof(Word));
  slots[FRAME] = (reinterpret_cast<Word>(memory.data()) + FRAME_ALIGNMENT - 1) & -FRAME_ALIGNMENT;
  Word* const frame = reinterpret_cast<Word*>(slots[FRAME]);
  for (Word i = 0; i < frame_size; ++i, program += 2) frame[i] = program[0] + slots[program[1]];
  const std::lock_guard lock(device_locks[device % device_locks.size()]);
  for (Word index = 0; index < calls; ++index) {
    const Word function = *program++, count = *program++;
    Word arguments[MAX_ARGUMENTS] = {};
    for (Word i = 0; i < count; ++i) arguments[i] = frame[*program++];
    if (int status = call(function, arguments, std::make_index_sequence<MAX_ARGUMENTS>())) {
      return {index, status};
    }
  }
  return {};
}

// Routes: integrations/torch/routes.py writes them.

struct Reader {
  const Word* next;
  Word word() { return *next++; }
  Words list() {
    const Word count = word();
    next += count;
    return Words(next - count, next);
  }
};

struct Job {
  const Word* program;  // Null leaves this result to PyTorch.
  Word workspace_bytes, fuses_bias, a, b;
  Words sizes, strides;

  explicit Job(Reader& in)
      : program(reinterpret_cast<const Word*>(in.word())), workspace_bytes(in.word()),
        fuses_bias(in.word()), a(in.word()), b(in.word()), sizes(in.list()), strides(in.list()) {}
};

using Operands = std::array<Tensor, 3>;

struct Route {
  std::array<Words, 3> copy_strides;  // Empty for an operand that is used as it comes.
  Job first, second;                  // The output; or the input's and the weight's gradient.

  explicit Route(Reader in) : copy_strides{in.list(), in.list(), in.list()}, first(in), second(in) {}

  Operands arrange(Operands operands) const {
    for (size_t i = 0; i < operands.size(); ++i) {
      if (copy_strides[i].empty()) continue;
      const Tensor given = operands[i];
      operands[i] = given.new_empty_strided(given.sizes(), copy_strides[i]).copy_(given);
    }
    return operands;
  }
};

int32_t (*current_cuda_stream)(int32_t device, void** stream) = nullptr;

Word address(const Tensor& tensor) {
  return tensor.defined() ? reinterpret_cast<Word>(tensor.const_data_ptr()) : 0;
}

// Undefined if there is no memory for the workspace, or the program fails.
Tensor run(const Job& job, const Operands& operands, const Tensor& bias) {
  const Tensor& a = operands[job.a];
  const c10::Device device = a.device();
  const c10::DeviceGuard guard(device);
  Tensor out = a.new_empty_strided(job.sizes, job.strides);
  c10::DataPtr workspace;
  if (job.workspace_bytes) {
    try {
      workspace = c10::GetAllocator(device.type())->allocate(job.workspace_bytes);
    } catch (const c10::OutOfMemoryError&) {
      return {};
    }
  }
  void* stream = nullptr;
  if (device.is_cuda() && current_cuda_stream(device.index(), &stream)) return {};
  const Outcome outcome = execute(
      job.program, std::max<Word>(device.index(), 0),
      {0, 0, address(a), address(operands[job.b]), address(out), address(bias),
       reinterpret_cast<Word>(workspace.get()), reinterpret_cast<Word>(stream)});
  return outcome.status ? Tensor() : out;
}

// The table of known calls.

class Signature {
 public:
  template <class... Parts>
  explicit Signature(const Parts&... parts) {
    const at::Context& flags = at::globalContext();
    add(Word(flags.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV)));
    add(Word(flags.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::CONV)));
    add(flags.deterministicCuDNN() || flags.deterministicAlgorithms());
    add(flags.userEnabledCuDNN());
    add(flags.userEnabledMkldnn());
    (add(parts), ...);
  }

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(Word)};
  }

 private:
  void add(Word word) { words_.push_back(word); }
  void add(IntArrayRef list) {
    add(Word(list.size()));
    words_.append(list.begin(), list.end());
  }
  void add(const Tensor& tensor) {
    if (!tensor.defined()) return add(-1);
    add(tensor.sizes());
    add(tensor.strides());
    add(Word(tensor.scalar_type()));
    add(Word(tensor.device().type()));
    add(tensor.device().index());
    add(address(tensor) % 16);
  }

  c10::SmallVector<Word, 96> words_;
};

class Table {
 public:
  std::shared_ptr<const Route> find(const Signature& signature) {
    const std::lock_guard lock(mutex_);
    const auto found = routes_.find(signature.bytes());
    return found == routes_.end() ? nullptr : found->second;
  }

  // `encoded` is a tensor of words, or None for a call that Python has to keep serving.
  void remember(const Signature& signature, const c10::IValue& encoded) {
    if (!encoded.isTensor() || !encoded.toTensor().defined()) return;
    auto route = std::make_shared<const Route>(Reader{encoded.toTensor().const_data_ptr<Word>()});
    const std::lock_guard lock(mutex_);
    if (routes_.size() >= MAX_ROUTES) routes_.clear();
    routes_.insert_or_assign(std::string(signature.bytes()), std::move(route));
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    routes_.clear();
  }

 private:
  static constexpr size_t MAX_ROUTES = 1 << 14;
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const Route>, Hash, std::equal_to<>> routes_;
};

Table& table = *new Table;  // Never destroyed: other threads may convolve while the process exits.

std::atomic<bool> enabled = false;  // The hooks can outlast disable(): see hooks.py.

// torch.jit.trace records what these operators call, and would see nothing of a program.
bool is_left_to_pytorch() {
  return !enabled || c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
}

torch::jit::Stack ask_python(const char* name, const Tensor& operand, torch::jit::Stack stack) {
  const auto key = operand.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").redispatchBoxed(
      c10::DispatchKeySet(key), &stack);
  return stack;
}

// The two kernels.

Tensor convolution(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias_given,
                   IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, bool transposed,
                   IntArrayRef output_padding, Word groups) {
  const auto by_pytorch = [&] {
    return at::native::convolution(input, weight, bias_given, stride, padding, dilation, transposed,
                                   output_padding, groups);
  };
  if (is_left_to_pytorch()) return by_pytorch();
  const Tensor bias = bias_given.value_or(Tensor());
  const Signature signature(0, input, weight, bias, stride, padding, dilation, transposed,
                            output_padding, groups);
  if (const auto route = table.find(signature)) {
    const Job& job = route->first;
    if (!job.program) return by_pytorch();
    const Operands operands = route->arrange({input, weight, bias});
    if (const Tensor out = run(job, operands, operands[2]); out.defined()) {
      if (bias.defined() && !job.fuses_bias) {
        const Word shape[] = {bias.numel(), 1, 1, 1};
        out.add_(operands[2].view(IntArrayRef(shape, out.dim() - 1)));
      }
      return out;
    }
  }
  const auto answer = ask_python(
      "convtune::serve_convolution", input,
      {input, weight, bias.defined() ? c10::IValue(bias) : c10::IValue(), stride, padding, dilation,
       transposed, output_padding, groups});
  table.remember(signature, answer[1]);
  return answer[0].toTensor();
}

std::tuple<Tensor, Tensor, Tensor> convolution_backward(
    const Tensor& grad_output, const Tensor& input, const Tensor& weight,
    at::OptionalIntArrayRef bias_sizes, IntArrayRef stride, IntArrayRef padding,
    IntArrayRef dilation, bool transposed, IntArrayRef output_padding, Word groups,
    std::array<bool, 3> wanted) {
  const auto by_pytorch = [&](const Tensor& gradient, std::array<bool, 3> mask) {
    return at::native::convolution_backward(gradient, input, weight, bias_sizes, stride, padding,
                                            dilation, transposed, output_padding, groups, mask);
  };
  if (is_left_to_pytorch()) return by_pytorch(grad_output, wanted);
  const Signature signature(1, grad_output, input, weight, bias_sizes.value_or(IntArrayRef()),
                            stride, padding, dilation, transposed, output_padding, groups,
                            wanted[0], wanted[1], wanted[2]);
  if (const auto route = table.find(signature)) {
    const Job &for_input = route->first, &for_weight = route->second;
    const Operands operands = route->arrange({grad_output, input, weight});
    const std::array<bool, 3> left = {wanted[0] && !for_input.program,
                                      wanted[1] && !for_weight.program,
                                      wanted[2] && !for_weight.program};
    Tensor grad_input, grad_weight, grad_bias;
    if (left[0] || left[1] || left[2] || !(wanted[0] || wanted[1])) {
      std::tie(grad_input, grad_weight, grad_bias) = by_pytorch(operands[0], left);
    }
    if (for_input.program) grad_input = run(for_input, operands, {});
    if (for_weight.program) {
      grad_bias = Tensor();
      if (wanted[2] && for_weight.fuses_bias) {
        grad_bias = grad_output.new_empty({grad_output.size(1)});
      } else if (wanted[2]) {
        const Word axes[] = {0, 2, 3, 4};
        grad_bias = operands[0].sum(IntArrayRef(axes, grad_output.dim() - 1));
      }
      grad_weight = run(for_weight, operands, grad_bias);
    }
    if ((!for_input.program || grad_input.defined()) &&
        (!for_weight.program || grad_weight.defined())) {
      return {grad_input, grad_weight, grad_bias};
    }
  }
  const auto answer = ask_python(
      "convtune::serve_convolution_backward", input,
      {grad_output, input, weight, bias_sizes ? c10::IValue(*bias_sizes) : c10::IValue(), stride,
       padding, dilation, transposed, output_padding, groups, wanted});
  table.remember(signature, answer[3]);
  const auto tensor = [&](int i) { return answer[i].isTensor() ? answer[i].toTensor() : Tensor(); };
  return {tensor(0), tensor(1), tensor(2)};
}

torch::Library* hooks = nullptr;

// PyTorch warns that one of its kernels is being overridden.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

#define EXPORTED extern "C" __attribute__((visibility("default")))

EXPORTED void convtune_execute(const Word* program, Word device, const Word* bases, Outcome* out) {
  std::array<Word, SLOTS> slots = {};
  std::copy(bases, bases + SLOTS - A, slots.begin() + A);
  *out = execute(program, device, slots);
}

EXPORTED void convtune_install(decltype(current_cuda_stream) stream_getter) {
  current_cuda_stream = stream_getter;
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  hooks = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    hooks->impl("convolution", torch::dispatch(key, TORCH_FN(convolution)));
    hooks->impl("convolution_backward", torch::dispatch(key, TORCH_FN(convolution_backward)));
  }
}

EXPORTED void convtune_uninstall() {
  delete std::exchange(hooks, nullptr);
}

EXPORTED void convtune_reset(int is_enabled) {
  table.clear();
  enabled = is_enabled;
}
