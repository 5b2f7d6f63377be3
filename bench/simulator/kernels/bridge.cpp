// One boxed kernel that runs any CUDA operation as the CPU's, on the same memory. bridge.py says which.
//
// It is C++ because it then adds about a microsecond to an operation, and needs no GIL on the threads of
// autograd and NCCL. It includes few of torch's headers and none of CUDA's, since users compile it.

#define AT_PER_OPERATOR_HEADERS

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>

#include "memory.h"

namespace lockstep {
namespace {

using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

// These flags are `Treatment` in bridge.py, which explains them.
enum Treatment {
  kRefused = 1,
  kWidened = 2,
  kWidenedIfAlike = 4,
  kFloatStatistics = 8,
  kNeverWidened = 16,
  kMixesDevices = 32,
  kElementByElement = 64,
  kCopy = 128,
};

std::string gap;  // how the message begins when the simulator is at fault
int operators_defined = 0;

// Calls `visit` with each tensor that an argument or a result holds.
void for_each_tensor(const IValue& value, c10::function_ref<void(const Tensor&)> visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const IValue& element : value.toListRef()) for_each_tensor(element, visit);
  }
}

// Returns an argument or a result with each of its tensors exchanged. The caller's lists stay as they are.
IValue with_tensors(const IValue& value, c10::function_ref<Tensor(const Tensor&)> exchange) {
  if (value.isTensor() && value.toTensor().defined()) return exchange(value.toTensor());
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& element : value.toListRef()) list.push_back(with_tensors(element, exchange));
  return list;
}

bool is_short(const Tensor& tensor) {
  return tensor.scalar_type() == c10::kHalf || tensor.scalar_type() == c10::kBFloat16;
}

bool is_written(const c10::Argument& argument) {
  // Batch norm's schema does not admit that it writes its running statistics.
  return (argument.alias_info() && argument.alias_info()->isWrite()) || argument.name().starts_with("running_");
}

bool is_generator(const c10::Argument& argument) {
  c10::TypePtr type = argument.type();
  if (type->kind() == c10::TypeKind::OptionalType) type = type->containedType(0);
  return type->kind() == c10::TypeKind::GeneratorType;
}

// Returns the CPU generator for one draw. As on a GPU, the numbers depend on the CUDA generator's seed and
// offset alone, and the draw advances the offset. So saving and restoring that generator works unchanged.
at::Generator next_generator(const IValue& given, Device device) {
  bool is_given = given.isGenerator() && given.toGenerator().defined();
  at::Generator generator =
      is_given ? given.toGenerator() : at::detail::getCUDAHooks().getDefaultGenerator(device.index());
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
              generator.device().type(), "'");
  std::lock_guard lock(generator.mutex());
  uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);
  return at::detail::createCPUGenerator(c10::twang_mix64(c10::twang_mix64(generator.current_seed()) + offset));
}

// Returns whether torch's own `copy_` would be one cudaMemcpyAsync within a GPU.
bool is_plain_copy(const Tensor& to, const Tensor& from) {
  return to.device() == from.device() && to.key_set() == from.key_set() && to.dtype() == from.dtype() &&
      to.sizes() == from.sizes() && to.strides() == from.strides() && to.is_non_overlapping_and_dense();
}

class Bridge final : public c10::OperatorKernel {
 public:
  Bridge(const c10::FunctionSchema& schema, int treatment) : treatment_(treatment) {
    for (const auto& argument : schema.arguments()) {
      if (is_generator(argument)) generator_ = written_.size();
      written_.push_back(is_written(argument));
    }
  }

  void operator()(const OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    TORCH_CHECK_NOT_IMPLEMENTED(!(treatment_ & kRefused), gap, " ", op.operator_name(),
                                ", which has no kernel for the CPU.");
    c10::ArrayRef<IValue> given = torch::jit::last(*stack, written_.size());
    Device device = device_of(given);
    std::optional<Device> stranger = other_device(given, device);
    bool can_queue = treatment_ & kCopy && lockstep_queued && is_plain_copy(given[0].toTensor(), given[1].toTensor());
    if (can_queue || (stranger && treatment_ & kElementByElement)) {
      // These kernels serve every device, so the CPU's entry in the table takes the CUDA tensors themselves.
      op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
      return;
    }
    TORCH_CHECK(!stranger, "Expected all tensors to be on the same device, but found at least two devices, ",
                device, " and ", *stranger, "! (in ", op.operator_name(), ")");

    c10::DeviceGuard on_device(device);
    if (lockstep_queued) wait_for_streams(given);
    c10::impl::ExcludeDispatchKeyGuard below_hooks(
        c10::autograd_dispatch_keyset | c10::autocast_dispatch_keyset | c10::python_ks);
    Crossing crossing(device);
    Stack arguments;
    arguments.reserve(given.size());
    for (const IValue& value : given) {
      auto to_host = [&](const Tensor& tensor) { return crossing.to_host(tensor); };
      arguments.push_back(value.isDevice() ? IValue(Device(c10::kCPU)) : with_tensors(value, to_host));
    }
    if (generator_) arguments[*generator_] = next_generator(given[*generator_], device);

    Stack results = compute(op, arguments);

    for (size_t i = 0; i < given.size(); ++i) {
      if (written_[i]) for_each_tensor(given[i], [&](const Tensor& tensor) { crossing.update(tensor); });
    }
    torch::jit::drop(*stack, given.size());
    for (const IValue& value : results) {
      stack->push_back(with_tensors(value, [&](const Tensor& tensor) { return crossing.to_device(tensor); }));
    }
  }

 private:
  static Device device_of(c10::ArrayRef<IValue> arguments) {
    std::optional<Device> found;
    for (const IValue& value : arguments) {
      if (!found && value.isDevice() && value.toDevice().has_index()) found = value.toDevice();
      for_each_tensor(value, [&](const Tensor& tensor) {
        if (!found && tensor.is_cuda()) found = tensor.device();
      });
    }
    return found ? *found : c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice();
  }

  // Returns the device of an argument that a GPU would refuse. It may read a CPU tensor of no dimensions.
  std::optional<Device> other_device(c10::ArrayRef<IValue> arguments, Device device) const {
    std::optional<Device> found;
    size_t checked = treatment_ & kCopy ? 0 : treatment_ & kMixesDevices ? 1 : arguments.size();
    for (size_t i = 0; i < checked; ++i) {
      bool must_be_there = written_[i] || treatment_ & (kElementByElement | kMixesDevices);
      for_each_tensor(arguments[i], [&](const Tensor& tensor) {
        bool is_number = tensor.is_cpu() && tensor.dim() == 0 && !must_be_there;
        if (tensor.device() != device && !is_number) found = tensor.device();
      });
    }
    return found;
  }

  // A kernel computes at once, so all that is ahead of it on the current stream must be done first.
  static void wait_for_streams(c10::ArrayRef<IValue> arguments) {
    std::optional<Device> last;
    for (const IValue& value : arguments) {
      for_each_tensor(value, [&](const Tensor& tensor) {
        if (!tensor.is_cuda() || last == tensor.device()) return;
        last = tensor.device();
        c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(*last).synchronize();
      });
    }
  }

  Stack compute(const OperatorHandle& op, const Stack& arguments) const {
    std::optional<c10::ScalarType> first_short;
    std::optional<c10::ScalarType> last_floating;
    bool are_alike = true;
    for (const IValue& value : arguments) {
      for_each_tensor(value, [&](const Tensor& tensor) {
        if (!tensor.is_floating_point()) return;
        if (!first_short && is_short(tensor)) first_short = tensor.scalar_type();
        if (last_floating && last_floating != tensor.scalar_type()) are_alike = false;
        last_floating = tensor.scalar_type();
      });
    }
    if (first_short && (treatment_ & kWidened || (treatment_ & kWidenedIfAlike && are_alike))) {
      return compute_in_float32(op, arguments, *first_short);
    }
    try {
      Stack stack = arguments;
      op.callBoxed(&stack);
      return stack;
    } catch (const c10::NotImplementedError& error) {
      if (first_short && treatment_ & kNeverWidened) throw;
      if (first_short && are_alike) return compute_in_float32(op, arguments, *first_short);
      TORCH_CHECK_NOT_IMPLEMENTED(false, gap, " ", op.operator_name(),
                                  " on these arguments. The CPU's kernel says: ", error.what_without_backtrace());
    }
  }

  // Computes on float32 copies of the 16-bit tensors, and rounds each result once, as a GPU does.
  Stack compute_in_float32(const OperatorHandle& op, const Stack& arguments, c10::ScalarType type) const {
    struct Copy {
      Tensor original, wide;
    };
    std::vector<Copy> written;
    Stack stack;
    for (size_t i = 0; i < arguments.size(); ++i) {
      stack.push_back(with_tensors(arguments[i], [&](const Tensor& tensor) {
        Tensor wide = is_short(tensor) ? tensor.to(c10::kFloat) : tensor;
        if (written_[i]) written.push_back({tensor, wide});
        return wide;
      }));
    }
    op.callBoxed(&stack);
    for (const auto& [original, wide] : written) {
      if (original.is_same(wide)) continue;
      if (original.sizes() != wide.sizes()) original.resize_(wide.sizes());
      original.copy_(wide);
    }
    for (size_t i = 0; i < stack.size(); ++i) {
      stack[i] = with_tensors(stack[i], [&](const Tensor& result) {
        for (const auto& [original, wide] : written) {
          if (result.is_same(wide)) return original;
        }
        bool stays = result.scalar_type() != c10::kFloat || (i > 0 && treatment_ & kFloatStatistics);
        return stays ? result : result.to(type);
      });
    }
    return stack;
  }

  int treatment_;
  c10::SmallVector<bool, 16> written_;  // for each argument
  std::optional<size_t> generator_;     // the position of that argument
};

struct Counter final : c10::OpRegistrationListener {
  void onOperatorRegistered(const OperatorHandle&) override { ++operators_defined; }
  void onOperatorDeregistered(const OperatorHandle&) override {}
};

// torch warns when a kernel is replaced, which is just what we mean to do.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// A registration lasts as long as its handle, and ours must outlive every tensor.
void keep(c10::RegistrationHandleRAII&& handle) { new c10::RegistrationHandleRAII(std::move(handle)); }

// Returns whether an operation only makes a view or changes a tensor's shape, and so launches nothing.
bool only_views(const OperatorHandle& op) {
  for (const auto& result : op.schema().returns()) {
    if (result.alias_info() && !result.alias_info()->isWrite()) return true;
  }
  return op.hasTag(at::Tag::inplace_view);
}

}  // namespace

extern "C" void lockstep_start_bridge(const char* gap_text) {
  gap = gap_text;
  keep(c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Counter>()));
}

extern "C" int lockstep_operators_defined() { return operators_defined; }

// Takes the place of an operation's kernel for a key, such as SparseCUDA, unless it only makes a view.
extern "C" void lockstep_bridge(const char* name, const char* overload, const char* key, int treatment) {
  auto& dispatcher = c10::Dispatcher::singleton();
  std::optional<OperatorHandle> op = dispatcher.findSchema({name, overload});
  if (!op || only_views(*op)) return;
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  auto kernel = c10::KernelFunction::makeFromBoxedKernel(
      c10::BoxedKernel::makeFromFunctor(std::make_unique<Bridge>(op->schema(), treatment)));
  keep(dispatcher.registerImpl(op->operator_name(), c10::parseDispatchKey(key), std::move(kernel), std::nullopt,
                               nullptr, "the simulated GPUs"));
}

}  // namespace lockstep
