// The XLA FFI handler: looks a plan up by name, and runs it on XLA's buffers and XLA's stream.
//
// It does not declare itself compatible with command buffers, so XLA never records it in one.

#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <string_view>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

using Word = int64_t;

constexpr Word CPU = -1;  // The device of a plan for the CPU.
constexpr Word WORKSPACE_ALIGNMENT = 256;
constexpr int MOST_BASES = 16;

struct Outcome {
  Word call = 0;
  Word status = 0;
};

// The launcher's convtune_execute, which holds its lock on the device, or Python's stand-in.
using Execute = void (*)(const Word* program, Word device, const Word* bases, Outcome* outcome);

struct Plan {
  Execute execute;
  const Word* program;
};

// Never destroyed: XLA's threads may outlive this library's destructors.
auto& plans = *new std::map<Word, std::map<std::string, Plan, std::less<>>>;
auto& plans_lock = *new std::shared_mutex;  // Shared for as long as a plan runs.

const Plan* find(Word device, std::string_view name) {
  const auto of_device = plans.find(device);
  if (of_device == plans.end()) return nullptr;
  const auto plan = of_device->second.find(name);
  return plan == of_device->second.end() ? nullptr : &plan->second;
}

Word address(const ffi::AnyBuffer& buffer) {
  return reinterpret_cast<Word>(buffer.untyped_data());
}

// Further operands only make the call wait for them.
ffi::Error run(void* stream, Word device, ffi::AnyBuffer a, ffi::AnyBuffer b, ffi::RemainingArgs,
               ffi::Result<ffi::AnyBuffer> out, ffi::Result<ffi::AnyBuffer> workspace,
               std::string_view name) {
  const std::shared_lock lock(plans_lock);
  const Plan* plan = find(device, name);
  if (plan == nullptr) {
    return {ffi::ErrorCode::kNotFound,
            "convtune has no plan \"" + std::string(name) + "\" for this device in this process: " +
                "a compiled program runs only where its function has been traced and lowered"};
  }
  const Word aligned = (address(*workspace) + WORKSPACE_ALIGNMENT - 1) & -WORKSPACE_ALIGNMENT;
  const std::array<Word, MOST_BASES> bases = {
      address(a), address(b), address(*out), /*bias=*/0, aligned, reinterpret_cast<Word>(stream)};
  Outcome outcome;
  plan->execute(plan->program, device == CPU ? 0 : device, bases.data(), &outcome);
  if (outcome.status == 0) return ffi::Error::Success();
  return ffi::Error::Internal("convtune: call " + std::to_string(outcome.call) + " of \"" +
                              std::string(name) + "\" failed with status " +
                              std::to_string(outcome.status));
}

template <typename Binding>
auto with_buffers(Binding binding) {
  return std::move(binding)
      .template Arg<ffi::AnyBuffer>()
      .template Arg<ffi::AnyBuffer>()
      .RemainingArgs()
      .template Ret<ffi::AnyBuffer>()
      .template Ret<ffi::AnyBuffer>()
      .template Attr<std::string_view>("plan");
}

// XLA has no stream to give on the CPU, and all its CPU devices share their plans.
constexpr auto on_cpu = [](int32_t, auto... rest) { return run(nullptr, CPU, rest...); };

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(convtune_on_cpu, on_cpu,
                              with_buffers(ffi::Ffi::Bind().Ctx<ffi::DeviceOrdinal>()));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    convtune_on_cuda, run,
    with_buffers(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>().Ctx<ffi::DeviceOrdinal>()));

extern "C" void convtune_add(const char* name, Word device, Execute execute, const Word* program) {
  const std::unique_lock lock(plans_lock);
  plans[device][name] = {execute, program};
}

// Returns once no plan is running.
extern "C" void convtune_clear() {
  const std::unique_lock lock(plans_lock);
  plans.clear();
}

#pragma GCC visibility pop
