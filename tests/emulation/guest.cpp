// Runs under qemu, and calls a library's functions for arm.py: `guest LIBRARY DESCRIPTOR SIZE`.
//
// It first answers with the address at which it has mapped the shared memory.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

using Word = uint64_t;

static bool answer(Word word) { return write(STDOUT_FILENO, &word, sizeof word) == sizeof word; }

static int fail(const char* why) {
  std::fprintf(stderr, "%s\n", why);
  return 1;
}

int main(int, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  if (!library) return fail(dlerror());
  void* memory = mmap(nullptr, atol(argv[3]), PROT_READ | PROT_WRITE, MAP_SHARED, atoi(argv[2]), 0);
  if (memory == MAP_FAILED) return fail("cannot map the shared memory");

  struct {
    char name[32];
    Word words[6];
  } call;
  for (Word result = Word(memory);
       answer(result) && read(STDIN_FILENO, &call, sizeof call) == sizeof call;) {
    // Integers and pointers all travel in registers, and a function ignores the spare ones.
    const auto function = (Word (*)(Word, Word, Word, Word, Word, Word))dlsym(library, call.name);
    if (!function) return fail(dlerror());
    const auto [a, b, c, d, e, f] = call.words;
    result = function(a, b, c, d, e, f);
  }
}
