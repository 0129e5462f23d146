// Calls the kernels that arm.py asks for, on tensors in a file that both have mapped.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

// Integers and doubles travel in separate registers, so this one type fits every kernel.
typedef int64_t Integer;
typedef Integer Kernel(Integer, Integer, Integer, Integer, Integer, Integer, Integer, Integer,
                       Integer, Integer, Integer, Integer, double, double);

int main(int count, char **arguments) {
    int file = open(arguments[1], O_RDWR);
    mmap((void *)(1l << 36), 1 << 26, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    struct { char name[32]; Integer i[12]; double d[2]; } call;
    while (read(0, &call, sizeof call) == sizeof call) {
        Kernel *kernel = (Kernel *)dlsym(dlopen(NULL, RTLD_NOW), call.name);
        Integer *i = call.i;
        Integer result = kernel(i[0], i[1], i[2], i[3], i[4], i[5], i[6], i[7], i[8], i[9], i[10],
                                i[11], call.d[0], call.d[1]);
        if (write(1, &result, sizeof result) < 0) return 1;
    }
    return 0;
}
