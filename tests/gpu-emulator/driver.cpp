// A stand-in for libcuda that runs Embank's own kernel sources on the CPU, so that the GPU tier is
// tested where there is no GPU. Work runs at once and in order: it can't show a race or a wrong
// ordering of streams. `make test-gpu` runs the same tests on a real card.
//
// EMULATED_DRIVER_VERSION and EMULATED_FREE_BYTES set what it reports. While the file named by
// EMULATED_LOSS_FILE exists, the device is lost. Linked as libcufile.so.0, it stands in for cuFile too.
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "cuda_on_cpu.h"
#include "cufile.h"
#include "kernels.cu"

namespace {

constexpr int SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, NOT_FOUND = 500,
              LAUNCH_FAILED = 719;
constexpr unsigned WARP = 32;
using Kernel = void (*)(Args);

struct Lane {
  jmp_buf resume;
  bool finished;
  unsigned waiting_for;
  uint32_t brought, received[WARP];
  char stack[64 << 10];
};

std::mutex device;
Lane lanes[WARP];
jmp_buf scheduler;
Kernel running;
Args arguments;
thread_local int contexts_entered;

// Unlike swapcontext, this makes no system call.
void switch_to(jmp_buf to, jmp_buf from) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void lane_main(int number) {
  for (;;) {
    lanes[number].finished = true;
    switch_to(scheduler, lanes[number].resume);
    running(arguments);
  }
}

void start_lane(int number) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {lanes[number].stack, 0, sizeof lanes[number].stack};
  makecontext(&context, (void (*)())lane_main, 1, number);
  if (!_setjmp(scheduler)) setcontext(&context);
}

bool release_meeting(unsigned mask) {
  for (unsigned lane = 0; lane < WARP; lane++) {
    if (mask >> lane & 1 && lanes[lane].waiting_for != mask) return false;
  }
  for (unsigned lane = 0; lane < WARP; lane++) {
    if (!(mask >> lane & 1)) continue;
    for (unsigned other = 0; other < WARP; other++) lanes[lane].received[other] = lanes[other].brought;
    lanes[lane].waiting_for = 0;
  }
  return true;
}

void run_warp(unsigned first_thread) {
  for (Lane& lane : lanes) lane.finished = false;
  for (bool released = true; released;) {
    // Last lane first, so that no kernel gets away with assuming an order.
    for (unsigned number = WARP; number-- > 0;) {
      threadIdx.x = first_thread + number;
      if (!lanes[number].finished && !lanes[number].waiting_for) switch_to(lanes[number].resume, scheduler);
    }
    released = false;
    for (Lane& lane : lanes) released |= lane.waiting_for && release_meeting(lane.waiting_for);
  }
  if (std::any_of(lanes, lanes + WARP, [](Lane& lane) { return !lane.finished; })) {
    std::fputs("a lane waits for one that never comes\n", stderr);
    std::abort();
  }
}

long long setting(const char* name, long long otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoll(text) : otherwise;
}

int health() {
  const char* loss = std::getenv("EMULATED_LOSS_FILE");
  return !contexts_entered ? INVALID_CONTEXT : loss && access(loss, F_OK) == 0 ? LAUNCH_FAILED : SUCCESS;
}

int copy(void* to, const void* from, size_t bytes) {
  if (health() == SUCCESS && bytes > 0) std::memcpy(to, from, bytes);
  return health();
}

int handle(void** made) {
  static char next[1 << 16];
  static unsigned used;
  *made = next + __atomic_fetch_add(&used, 1, __ATOMIC_RELAXED) % sizeof next;
  return SUCCESS;
}

size_t free_bytes() { return setting("EMULATED_FREE_BYTES", 16ll << 30); }

}  // namespace

const uint32_t* meet(unsigned mask, uint32_t value) {
  Lane& lane = lanes[threadIdx.x % WARP];
  lane.waiting_for = mask;
  lane.brought = value;
  switch_to(scheduler, lane.resume);
  return lane.received;
}

extern "C" {

int cuDriverGetVersion(int* version) { return *version = setting("EMULATED_DRIVER_VERSION", 12040), SUCCESS; }
int cuInit(unsigned) { return SUCCESS; }
int cuDeviceGet(int* ordinal, int) { return *ordinal = 0, SUCCESS; }
int cuDeviceGetName(char* name, int room, int) { return std::snprintf(name, room, "emulated GPU"), SUCCESS; }
int cuDevicePrimaryCtxRetain(void** context, int) { return handle(context); }
int cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
int cuCtxPushCurrent_v2(void*) { return contexts_entered++, SUCCESS; }
int cuCtxPopCurrent_v2(void**) { return contexts_entered--, SUCCESS; }

int cuModuleLoadData(void** module, const void*) {
  Dl_info library;
  dladdr((void*)&cuInit, &library);
  return *module = dlopen(library.dli_fname, RTLD_NOW), SUCCESS;
}
int cuModuleGetFunction(void** function, void* module, const char* name) {
  return (*function = dlsym(module, name)) ? SUCCESS : NOT_FOUND;
}
int cuModuleUnload(void*) { return SUCCESS; }

int cuStreamCreate(void** stream, unsigned) { return handle(stream); }
int cuStreamDestroy_v2(void*) { return SUCCESS; }
int cuStreamSynchronize(void*) { return health(); }
int cuStreamQuery(void*) { return health(); }
int cuStreamWaitEvent(void*, void*, unsigned) { return health(); }
int cuEventCreate(void** event, unsigned) { return handle(event); }
int cuEventDestroy_v2(void*) { return SUCCESS; }
int cuEventRecord(void*, void*) { return health(); }
int cuEventSynchronize(void*) { return health(); }

int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = *total = free_bytes(), SUCCESS; }
int cuMemAlloc_v2(void** memory, size_t bytes) {
  if (bytes > free_bytes() || posix_memalign(memory, 256, bytes)) return OUT_OF_MEMORY;
  // A card's new memory holds anything.
  return std::memset(*memory, 0xa5, bytes), SUCCESS;
}
int cuMemHostAlloc(void** memory, size_t bytes, unsigned) { return cuMemAlloc_v2(memory, bytes); }
int cuMemFree_v2(void* memory) { return std::free(memory), SUCCESS; }
int cuMemFreeHost(void* memory) { return std::free(memory), SUCCESS; }
int cuMemsetD8Async(void* at, unsigned char value, size_t bytes, void*) { return std::memset(at, value, bytes), health(); }
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void*) { return copy(to, from, bytes); }
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void*) { return copy(to, from, bytes); }

int cuLaunchKernel(Kernel kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned,
                   void*, void** parameters, void**) {
  if (blocks == 0) return INVALID_VALUE;
  if (health() != SUCCESS) return health();
  std::lock_guard lock(device);
  if (!running) {
    for (unsigned number = 0; number < WARP; number++) start_lane(number);
  }
  running = kernel;
  arguments = *(Args*)parameters[0];
  gridDim.x = blocks;
  blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
    for (unsigned first = 0; first < threads; first += WARP) run_warp(first);
  }
  return SUCCESS;
}
}
