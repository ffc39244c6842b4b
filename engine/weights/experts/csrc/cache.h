// Which expert is in which slot of VRAM and RAM. It moves no data, so a trace can be replayed through it.
// cache.py mirrors the structures and explains the calls.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define NONE (-1)

typedef struct Cache Cache;

typedef struct {
    int32_t vram_slot;  // NONE if the CPU is to compute the expert
    int32_t ram_slot;  // NONE for a hit in VRAM
    int32_t spill_slot;  // the RAM slot that must first get the VRAM slot's old contents, or NONE
    int32_t reads;  // whether the RAM slot must be read from the drive
} Placement;

// `uses` counts the tokens that want each key, or is NULL for one each. Returns how many need a read.
EXPORT size_t cache_place(Cache *cache, const int32_t *keys, const int32_t *uses, size_t count, size_t tokens,
                          float cpu_share, Placement *placements);
EXPORT void cache_end_layer(Cache *cache, size_t first_key, size_t count);
