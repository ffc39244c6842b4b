// A recorded pass runs here from end to end, without returning to Python.
#include "simd.h"

typedef struct {
    void (*function)(const void *op);
    const void *op;
} Call;

EXPORT void replay(const Call *calls, size_t count) {
    for (size_t i = 0; i < count; i++) calls[i].function(calls[i].op);
}
