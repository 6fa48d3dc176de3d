// A stand-in for the calls that Embank makes to cuFile. It checks what the real one demands, and moves
// at most 1000 bytes a call, so that every transfer is short.
//
// EMULATED_CUFILE=unregistered refuses every file, as cuFile does without udev records, and
// EMULATED_CUFILE=failing fails every transfer.
#pragma once
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>

namespace cufile {

constexpr int DIO_NOT_SET = 5020, ALREADY_REGISTERED = 5023, NOT_REGISTERED = 5024, INTERNAL_ERROR = 5030;

struct Status {
  int cufile, cuda;
};

struct Description {
  int kind;
  union {
    int descriptor;
    void* handle;
  };
  void* operations;
};

inline std::mutex lock;
inline std::map<char*, size_t> buffers;

inline bool is(const char* mode) { return std::getenv("EMULATED_CUFILE") && std::string(mode) == std::getenv("EMULATED_CUFILE"); }

template <class Call>
ssize_t transfer(Call call, int* file, char* buffer, size_t bytes, off_t offset, off_t skip) {
  std::lock_guard guard(lock);
  if (is("failing")) return -INTERNAL_ERROR;
  if (!buffers.count(buffer) || skip + bytes > buffers[buffer]) return -NOT_REGISTERED;
  return call(*file, buffer + skip, std::min<size_t>(bytes, 1000), offset);
}

extern "C" {

Status cuFileDriverOpen() { return {}; }

Status cuFileHandleRegister(int** file, Description* description) {
  int flags = fcntl(description->descriptor, F_GETFL);
  if (is("unregistered") || description->kind != 1) return {INTERNAL_ERROR, 0};
  if (!(flags & O_DIRECT)) return {DIO_NOT_SET, 0};
  // The real one takes unaligned transfers too.
  *file = new int(open(("/proc/self/fd/" + std::to_string(description->descriptor)).c_str(), flags & O_ACCMODE));
  return {};
}

void cuFileHandleDeregister(int* file) { close(*file), delete file; }

Status cuFileBufRegister(char* buffer, size_t bytes, int) {
  std::lock_guard guard(lock);
  return {buffers.emplace(buffer, bytes).second ? 0 : ALREADY_REGISTERED, 0};
}

Status cuFileBufDeregister(char* buffer) {
  std::lock_guard guard(lock);
  return {buffers.erase(buffer) ? 0 : NOT_REGISTERED, 0};
}

ssize_t cuFileRead(int* file, char* buffer, size_t bytes, off_t offset, off_t skip) {
  return transfer(pread, file, buffer, bytes, offset, skip);
}

ssize_t cuFileWrite(int* file, char* buffer, size_t bytes, off_t offset, off_t skip) {
  return transfer(pwrite, file, buffer, bytes, offset, skip);
}
}

}  // namespace cufile
