// An expert's score is the sum of two decaying use counts, and the lowest score is evicted.
// Scores outlive eviction, so an expert that keeps coming back earns its place.
#include "cache.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

// Chosen by replaying real routing; docs/experts.md has the figures.
#define RECENT_DECAY 0.70710678f  // a half-life of 2 passes
#define FREQUENT_DECAY 0.99729606f  // 256 passes
#define RECENT_WEIGHT 24.0f
// A prompt's chunk counts as only this many tokens, or it would flush what decoding has taught the cache.
#define MOST_RECENT_TOKENS 1.0f
#define MOST_FREQUENT_TOKENS 16.0f

// Priorities that are not scores.
#define EMPTY (-2.0f)
#define SPARE_COPY (-1.0f)  // in RAM, of an expert that VRAM has too
#define HELD INFINITY

typedef struct {
    float priority;
    int32_t slot;
} Entry;

typedef struct {
    int32_t key;
    int32_t position;  // in the heap
    uint32_t filled_in;  // the pass
    uint32_t held_by;  // the call of cache_place, or FILLER, or 0
} Slot;

#define FILLER UINT32_MAX

typedef struct {
    size_t size, held_count;
    Slot *slots;
    Entry *heap;  // the next victim is first
    int32_t *slot_of;  // for each key
    int32_t *held;
} Pool;

struct Cache {
    uint64_t vram_hits, ram_hits, drive_reads, on_cpu, uploads, reads, spills;  // cache.py reads these
    size_t keys;
    float *recent, *frequent;
    Pool vram, ram;
    bool spills_allowed;
    uint32_t pass, call;
    float cpu_debt;
    pthread_mutex_t lock;  // against the thread that fills RAM
};

static float score(const Cache *cache, int32_t key) {
    return RECENT_WEIGHT * cache->recent[key] + cache->frequent[key];
}

static float priority(const Cache *cache, const Pool *pool, int32_t slot) {
    const int32_t key = pool->slots[slot].key;
    if (pool->slots[slot].held_by) return HELD;
    if (key == NONE) return EMPTY;
    return pool == &cache->ram && cache->vram.slot_of[key] != NONE ? SPARE_COPY : score(cache, key);
}

static void put(Pool *pool, size_t position, Entry entry) {
    pool->heap[position] = entry;
    pool->slots[entry.slot].position = position;
}

static void sift_down(Pool *pool, size_t position, Entry entry) {
    for (size_t child; (child = 2 * position + 1) < pool->size; position = child) {
        child += child + 1 < pool->size && pool->heap[child + 1].priority < pool->heap[child].priority;
        if (pool->heap[child].priority >= entry.priority) break;
        put(pool, position, pool->heap[child]);
    }
    put(pool, position, entry);
}

static void reorder(const Cache *cache, Pool *pool, int32_t slot) {
    const Entry entry = {priority(cache, pool, slot), slot};
    size_t position = pool->slots[slot].position;
    for (; position && pool->heap[(position - 1) / 2].priority > entry.priority;
         position = (position - 1) / 2)
        put(pool, position, pool->heap[(position - 1) / 2]);
    sift_down(pool, position, entry);
}

static void reorder_all(const Cache *cache, Pool *pool) {
    for (size_t position = pool->size; position--;) {
        const int32_t slot = pool->heap[position].slot;
        sift_down(pool, position, (Entry){priority(cache, pool, slot), slot});
    }
}

static void hold(Cache *cache, Pool *pool, int32_t slot) {
    if (!pool->slots[slot].held_by) pool->held[pool->held_count++] = slot;
    pool->slots[slot].held_by = cache->call;
    reorder(cache, pool, slot);
}

static void assign(Pool *pool, int32_t slot, int32_t key) {
    if (pool->slots[slot].key != NONE) pool->slot_of[pool->slots[slot].key] = NONE;
    if (key != NONE) pool->slot_of[key] = slot;
    pool->slots[slot].key = key;
}

// Gives the key the next victim's slot, and holds it.
static int32_t evict_for(Cache *cache, Pool *pool, int32_t key) {
    const int32_t slot = pool->heap[0].slot;
    if (pool->heap[0].priority == HELD) abort();  // cache.py rules this out; going on would give wrong tokens
    assign(pool, slot, key);
    pool->slots[slot].filled_in = cache->pass;
    hold(cache, pool, slot);
    return slot;
}

// RAM takes over what leaves VRAM, so that the two hold different experts and their sizes add up.
static void admit_to_vram(Cache *cache, int32_t key, Placement *placement) {
    const int32_t victim = cache->vram.slots[cache->vram.heap[0].slot].key;
    placement->vram_slot = evict_for(cache, &cache->vram, key);
    cache->uploads++;
    if (victim == NONE) return;
    if (cache->ram.slot_of[victim] != NONE) {
        reorder(cache, &cache->ram, cache->ram.slot_of[victim]);
    } else if (cache->spills_allowed && score(cache, victim) > cache->ram.heap[0].priority) {
        placement->spill_slot = evict_for(cache, &cache->ram, victim);
        cache->spills++;
    }
}

// The CPU takes its share of the misses, those with the lowest scores. Returns a bit for each.
// Nothing here depends on timing, so the same command makes the same choice.
static uint64_t choose_for_cpu(Cache *cache, const int32_t *keys, size_t count, float share) {
    if (!share || count > 64 || cache->vram.heap[0].priority == EMPTY) return 0;
    uint64_t chosen = 0;
    for (size_t i = 0; i < count; i++) cache->cpu_debt += cache->vram.slot_of[keys[i]] == NONE ? share : 0;
    for (; cache->cpu_debt >= 0.5f; cache->cpu_debt--) {
        int coldest = NONE;
        for (size_t i = 0; i < count; i++) {
            if (cache->vram.slot_of[keys[i]] != NONE || chosen >> i & 1) continue;
            if (coldest == NONE || score(cache, keys[i]) < score(cache, keys[coldest])) coldest = i;
        }
        if (coldest == NONE) break;
        chosen |= 1ull << coldest;
    }
    return chosen;
}

size_t cache_place(Cache *cache, const int32_t *keys, const int32_t *uses, size_t count, size_t tokens,
                   float cpu_share, Placement *placements) {
    pthread_mutex_lock(&cache->lock);
    cache->call = cache->call % (FILLER - 1) + 1;
    // All that is present is held before anything is evicted.
    for (size_t i = 0; i < count; i++) {
        const int32_t key = keys[i], wanted = uses ? uses[i] : 1;
        const int32_t in_vram = cache->vram.slot_of[key], in_ram = cache->ram.slot_of[key];
        cache->recent[key] += wanted * fminf(1, MOST_RECENT_TOKENS / tokens);
        cache->frequent[key] += wanted * fminf(1, MOST_FREQUENT_TOKENS / tokens);
        placements[i] = (Placement){in_vram, in_vram == NONE ? in_ram : NONE, NONE, false};
        if (in_vram != NONE) {
            cache->vram_hits += wanted;
            hold(cache, &cache->vram, in_vram);
        } else if (in_ram != NONE) {
            cache->ram_hits += wanted;
            hold(cache, &cache->ram, in_ram);
        } else {
            cache->drive_reads += wanted;
            placements[i].reads = true;
        }
    }
    size_t reads = 0;
    for (size_t i = 0; i < count; i++) {
        if (placements[i].reads) placements[i].ram_slot = evict_for(cache, &cache->ram, keys[i]), reads++;
    }
    cache->reads += reads;
    if (cache->vram.size) {
        const uint64_t on_cpu = choose_for_cpu(cache, keys, count, cpu_share);
        cache->on_cpu += __builtin_popcountll(on_cpu);
        for (size_t i = 0; i < count; i++) {
            if (placements[i].vram_slot == NONE && !(on_cpu && on_cpu >> i & 1))
                admit_to_vram(cache, keys[i], &placements[i]);
        }
    }
    pthread_mutex_unlock(&cache->lock);
    return reads;
}

static void release_in(const Cache *cache, Pool *pool, bool keep_latest) {
    size_t kept = 0;
    for (size_t i = 0; i < pool->held_count; i++) {
        const int32_t slot = pool->held[i];
        if (keep_latest && pool->slots[slot].held_by == cache->call) {
            pool->held[kept++] = slot;
        } else {
            pool->slots[slot].held_by = 0;
            reorder(cache, pool, slot);
        }
    }
    pool->held_count = kept;
}

EXPORT void cache_release(Cache *cache, bool keep_latest) {
    pthread_mutex_lock(&cache->lock);
    release_in(cache, &cache->vram, keep_latest);
    release_in(cache, &cache->ram, keep_latest);
    pthread_mutex_unlock(&cache->lock);
}

static float decayed(float count, float decay) { return count > 1e-6f ? count * decay : 0; }  // no denormals

// Layer by layer. Were all aged at once, the layers that a pass has yet to reach would always look colder
// than those behind it, and lose the very experts that they are about to need.
void cache_end_layer(Cache *cache, size_t first_key, size_t count) {
    pthread_mutex_lock(&cache->lock);
    release_in(cache, &cache->vram, false);
    release_in(cache, &cache->ram, false);
    const bool ram_evicts = cache->ram.size < cache->keys;
    for (size_t key = first_key; key < first_key + count; key++) {
        cache->recent[key] = decayed(cache->recent[key], RECENT_DECAY);
        cache->frequent[key] = decayed(cache->frequent[key], FREQUENT_DECAY);
        if (cache->vram.slot_of[key] != NONE)
            reorder(cache, &cache->vram, cache->vram.slot_of[key]);
        else if (ram_evicts && cache->ram.slot_of[key] != NONE)
            reorder(cache, &cache->ram, cache->ram.slot_of[key]);
    }
    pthread_mutex_unlock(&cache->lock);
}

EXPORT void cache_begin_pass(Cache *cache) { cache->pass = cache->pass % UINT32_MAX + 1; }

EXPORT void cache_forget_pass(Cache *cache) {
    cache_release(cache, false);
    pthread_mutex_lock(&cache->lock);
    Pool *const pools[] = {&cache->vram, &cache->ram};
    for (size_t i = 0; i < 2; i++) {
        for (size_t slot = 0; slot < pools[i]->size; slot++)
            if (pools[i]->slots[slot].filled_in == cache->pass) assign(pools[i], slot, NONE);
        reorder_all(cache, pools[i]);
    }
    pthread_mutex_unlock(&cache->lock);
}

static bool is_cached(const Cache *cache, int32_t key) {
    return cache->vram.slot_of[key] != NONE || cache->ram.slot_of[key] != NONE;
}

EXPORT int32_t cache_claim_empty(Cache *cache, int32_t key) {
    pthread_mutex_lock(&cache->lock);
    int32_t slot = NONE;
    if (!is_cached(cache, key) && cache->ram.heap[0].priority == EMPTY) {
        slot = cache->ram.heap[0].slot;
        cache->ram.slots[slot].held_by = FILLER;
        reorder(cache, &cache->ram, slot);
    }
    pthread_mutex_unlock(&cache->lock);
    return slot;
}

EXPORT void cache_publish(Cache *cache, int32_t slot, int32_t key, uint32_t *offsets_of_key,
                          const uint32_t *offsets) {
    pthread_mutex_lock(&cache->lock);
    if (key != NONE && !is_cached(cache, key)) {  // a pass may have read it meanwhile
        assign(&cache->ram, slot, key);
        for (size_t slice = 0; slice < 3; slice++) offsets_of_key[slice] = offsets[slice];
    }
    cache->ram.slots[slot].held_by = cache->ram.slots[slot].filled_in = 0;
    reorder(cache, &cache->ram, slot);
    pthread_mutex_unlock(&cache->lock);
}

static bool make_pool(Pool *pool, size_t size, size_t keys) {
    *pool = (Pool){size, 0, calloc(size + 1, sizeof(Slot)), calloc(size + 1, sizeof(Entry)),
                   calloc(keys, sizeof(int32_t)), calloc(size + 1, sizeof(int32_t))};
    if (!pool->slots || !pool->heap || !pool->slot_of || !pool->held) return false;
    for (size_t key = 0; key < keys; key++) pool->slot_of[key] = NONE;
    for (size_t slot = 0; slot < size; slot++) {
        pool->slots[slot].key = NONE;
        put(pool, slot, (Entry){EMPTY, slot});
    }
    return true;
}

static void free_pool(Pool *pool) {
    free(pool->slots), free(pool->heap), free(pool->slot_of), free(pool->held);
}

EXPORT void cache_free(Cache *cache) {
    free_pool(&cache->vram), free_pool(&cache->ram);
    free(cache->recent), free(cache->frequent), free(cache);
}

EXPORT Cache *cache_new(size_t keys, size_t vram_slots, size_t ram_slots, bool spills_allowed) {
    Cache *cache = malloc(sizeof(Cache));
    if (!cache) return NULL;
    *cache = (Cache){.keys = keys,
                     .recent = calloc(keys, sizeof(float)),
                     .frequent = calloc(keys, sizeof(float)),
                     .spills_allowed = spills_allowed,
                     .pass = 1,
                     .lock = PTHREAD_MUTEX_INITIALIZER};
    if (cache->recent && cache->frequent && make_pool(&cache->vram, vram_slots, keys) &&
        make_pool(&cache->ram, ram_slots, keys))
        return cache;
    cache_free(cache);
    return NULL;
}
