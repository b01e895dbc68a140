// What a CPU build of torch lacks before it will believe in CUDA: a device guard, the CUDA hooks
// and a pinned allocator. Device memory is host memory under another label.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <mutex>

namespace {

// A process works on one GPU, as a rank does.
c10::DeviceIndex chosen = 0, count = 1;

c10::Device label(bool on_gpu) {
  return on_gpu ? c10::Device(c10::kCUDA, chosen) : c10::Device(c10::kCPU);
}

// torch has no setter for these protected members.
struct TensorAccess : c10::TensorImpl {
  static constexpr auto device = &TensorAccess::device_opt_;
};
struct GeneratorAccess : c10::GeneratorImpl {
  static constexpr auto device = &GeneratorAccess::device_;
};

struct DeviceGuard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, label(true)); }
  c10::Device exchangeDevice(c10::Device) const override { return label(true); }
  c10::Device getDevice() const override { return label(true); }
  c10::DeviceIndex deviceCount() const noexcept override { return count; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};
C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard)

struct PinnedAllocator : c10::Allocator {
  std::mutex mutex;
  std::map<const char*, size_t> blocks;

  // Never destroyed, since tensors outlive static destructors.
  static PinnedAllocator& get() {
    static auto* only = new PinnedAllocator;
    return *only;
  }
  static void release(void* block) {
    get().unpin(block);
    c10::free_cpu(block);
  }
  c10::DataPtr allocate(size_t bytes) override {
    void* block = c10::alloc_cpu(bytes + 1);  // so that an empty tensor has an address too
    pin(block, bytes + 1);
    return {block, block, release, label(false)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  void pin(const void* block, size_t bytes) {
    std::lock_guard held(mutex);
    blocks[static_cast<const char*>(block)] = bytes;
  }
  void unpin(const void* block) {
    std::lock_guard held(mutex);
    blocks.erase(static_cast<const char*>(block));
  }
  bool owns(const void* address) {
    std::lock_guard held(mutex);
    auto block = blocks.upper_bound(static_cast<const char*>(address));
    if (block == blocks.begin()) return false;
    --block;
    return address < block->first + block->second;
  }
};

}  // namespace

extern "C" void choose_device(int index, int devices) { chosen = index, count = devices; }

extern "C" void pin(void* block, size_t bytes) { PinnedAllocator::get().pin(block, bytes); }

extern "C" void unpin(void* block) { PinnedAllocator::get().unpin(block); }

extern "C" void relabel_storage(c10::StorageImpl* storage, bool on_gpu) {
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(label(on_gpu));
}

extern "C" void relabel_tensor(c10::TensorImpl* tensor, bool on_gpu) {
  tensor->_change_backend_component_keys(label(on_gpu));
  tensor->*TensorAccess::device = label(on_gpu);
  if (tensor->has_storage()) {
    relabel_storage(tensor->unsafe_storage().unsafeGetStorageImpl(), on_gpu);
  }
}

extern "C" void relabel_generator(c10::GeneratorImpl* generator, bool on_gpu) {
  generator->*GeneratorAccess::device = label(on_gpu);
}

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return count; }
  DeviceIndex deviceCount() const override { return count; }
  DeviceIndex getCurrentDevice() const override { return chosen; }
  Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::get(); }
  bool isPinnedPtr(const void* block) const override { return PinnedAllocator::get().owns(block); }
  Generator getNewGenerator(DeviceIndex) const override {
    auto generator = detail::createCPUGenerator();
    relabel_generator(generator.unsafeGetGeneratorImpl(), true);
    return generator;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
