// Shows CUDA tensors to a CPU kernel as CPU tensors, and its results as CUDA tensors. Nothing is copied.
#pragma once

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/CPUAllocator.h>

#include <mutex>

// How many operations wait on the runtime's streams, as NCCL's calls do.
extern "C" volatile int lockstep_queued;

namespace lockstep {

using at::Tensor;
using c10::Device;
using c10::Storage;

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 55;

inline void* host_address(void* pointer) { return (void*)((uintptr_t)pointer & ~kDeviceBit); }
inline void* device_address(void* pointer) { return (void*)((uintptr_t)pointer | kDeviceBit); }

inline Storage make_storage(size_t bytes, c10::DataPtr data, bool resizable) {
  c10::Allocator* allocator = c10::GetAllocator(data.device().type());
  return Storage(Storage::use_byte_size_t(), bytes, std::move(data), allocator, resizable);
}

// Memory that a CPU kernel has allocated, and that now belongs to a GPU.
struct Adopted {
  Storage memory;
  // A block of the same size, never touched, by which the caching allocator counts the memory as in use.
  c10::DataPtr reservation;

  static c10::DataPtr pointer(const Storage& memory, Device device) {
    auto* adopted = new Adopted{memory, c10::GetAllocator(c10::kCUDA)->allocate(memory.nbytes())};
    void* data = memory.nbytes() ? device_address(memory.mutable_data()) : nullptr;
    return c10::DataPtr(data, adopted, &release, device);
  }

  // A GPU's memory is freed in the order of its streams, so a queued collective may still be using it.
  // It is therefore kept until something is freed while nothing is queued.
  static void release(void* context) {
    static auto& mutex = *new std::mutex;  // Tensors are freed even after static objects have gone.
    static auto& kept = *new std::vector<Storage>;
    std::unique_ptr<Adopted> adopted(static_cast<Adopted*>(context));
    std::lock_guard lock(mutex);
    if (lockstep_queued) {
      kept.push_back(std::move(adopted->memory));
    } else {
      kept.clear();
    }
  }
};

inline at::SparseTensorImpl* coo(const Tensor& tensor) {
  return static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

inline at::SparseCsrTensorImpl* compressed(const Tensor& tensor) {
  return static_cast<at::SparseCsrTensorImpl*>(tensor.unsafeGetTensorImpl());
}

inline bool is_compressed(const Tensor& tensor) { return tensor.key_set().has(c10::DispatchKey::SparseCsr); }

// The tensors of one call. Those that share a storage on one side share one on the other, so that the CPU's
// kernel sees which overlap, and a result that is a view of an argument stays one.
class Crossing {
 public:
  explicit Crossing(Device device) : device_(device) {}

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) {
      tensors_.push_back({tensor, tensor});
      return tensor;
    }
    for (const auto& known : tensors_) {
      if (known.given.is_same(tensor)) return known.host;
    }
    Tensor host = mirror(tensor, c10::kCPU);
    tensors_.push_back({tensor, host});
    return host;
  }

  Tensor to_device(const Tensor& host) {
    for (const auto& known : tensors_) {
      if (known.host.is_same(host)) return known.given;
    }
    return mirror(host, device_);
  }

  // Gives a tensor the shape and the memory that the kernel has given its alias, as an `out=` may get.
  void update(const Tensor& tensor) {
    if (!tensor.is_cuda()) return;
    Tensor host = to_host(tensor);
    if (tensor.is_sparse() || is_compressed(tensor)) {
      set_sparse_parts(tensor, host);
      return;
    }
    if (tensor.is_nested()) return;
    Storage storage = device_storage(host.storage());
    auto* impl = tensor.unsafeGetTensorImpl();
    if (!storage.is_alias_of(tensor.storage())) impl->set_storage_keep_dtype(storage);
    if (host.sizes() != tensor.sizes() || host.strides() != tensor.strides() ||
        host.storage_offset() != tensor.storage_offset()) {
      impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
    impl->_set_conj(host.is_conj());
    impl->_set_neg(host.is_neg());
  }

 private:
  struct TensorPair {
    Tensor given, host;
  };
  struct StoragePair {
    Storage device, host;
  };

  // Returns a tensor on the other side that has the same memory, layout and version counter.
  Tensor mirror(const Tensor& tensor, Device device) {
    auto* impl = tensor.unsafeGetTensorImpl();
    auto keys = [&](c10::DispatchKey layout) {
      auto backend = device.is_cpu() ? c10::BackendComponent::CPUBit : c10::BackendComponent::CUDABit;
      return c10::DispatchKeySet(c10::toRuntimePerBackendFunctionalityKey(layout, backend));
    };
    Tensor other;
    if (tensor.is_sparse()) {
      other = at::detail::make_tensor<at::SparseTensorImpl>(keys(c10::DispatchKey::Sparse), tensor.dtype());
      set_sparse_parts(other, tensor);
    } else if (is_compressed(tensor)) {
      other = at::detail::make_tensor<at::SparseCsrTensorImpl>(
          keys(c10::DispatchKey::SparseCsr), device, tensor.layout(), tensor.dtype());
      set_sparse_parts(other, tensor);
    } else {
      bool is_freed = tensor.numel() && !tensor.storage().nbytes() && !tensor._is_zerotensor();
      TORCH_CHECK(!is_freed, "CUDA error: an illegal memory access was encountered");
      other = Tensor(impl->shallow_copy_and_detach(impl->version_counter(), true));
      other.unsafeGetTensorImpl()->_change_backend_component_keys(device);
      const Storage& storage = tensor.storage();
      other.unsafeGetTensorImpl()->set_storage_keep_dtype(
          device.is_cpu() ? host_storage(storage) : device_storage(storage));
    }
    return other;
  }

  void set_sparse_parts(const Tensor& target, const Tensor& source) {
    auto part = [&](const Tensor& tensor) { return mirror(tensor, target.device()); };
    auto* impl = target.unsafeGetTensorImpl();
    bool could_change = impl->allow_tensor_metadata_change();
    impl->set_allow_tensor_metadata_change(true);
    if (source.is_sparse()) {
      auto* from = coo(source);
      coo(target)->raw_resize_(from->sparse_dim(), from->dense_dim(), source.sizes());
      coo(target)->set_indices_and_values_unsafe(part(from->indices()), part(from->values()));
      coo(target)->set_coalesced(from->coalesced());
    } else {
      auto* from = compressed(source);
      compressed(target)->set_member_tensors(
          part(from->compressed_indices()), part(from->plain_indices()), part(from->values()), source.sizes());
    }
    impl->set_allow_tensor_metadata_change(could_change);
  }

  Storage host_storage(const Storage& storage) {
    for (const auto& known : storages_) {
      if (known.device.is_alias_of(storage)) return known.host;
    }
    void* data = storage.nbytes() ? host_address(storage.mutable_data()) : nullptr;
    Storage host = make_storage(storage.nbytes(), c10::DataPtr(data, c10::kCPU), storage.resizable());
    storages_.push_back({storage, host});
    return host;
  }

  Storage device_storage(const Storage& host) {
    for (const auto& known : storages_) {
      if (!known.host.is_alias_of(host)) continue;
      if (host.nbytes() != known.device.nbytes()) {  // The kernel has moved it to a larger block.
        known.device.set_data_ptr_noswap(Adopted::pointer(host, known.device.device()));
        known.device.set_nbytes(host.nbytes());
      }
      return known.device;
    }
    Storage storage = make_storage(host.nbytes(), Adopted::pointer(host, device_), true);
    storages_.push_back({storage, host});
    return storage;
  }

  Device device_;
  c10::SmallVector<TensorPair, 6> tensors_;
  c10::SmallVector<StoragePair, 6> storages_;
};

}  // namespace lockstep
