/* Values are sorted by their keys: integers with no sign, of which the least comes first. */
#if defined(FZ_F32)
typedef float element;
#define SORT fz_sort_f32
#elif defined(FZ_F64)
typedef double element;
#define SORT fz_sort_f64
#elif defined(FZ_I32)
typedef int32_t element;
#define SORT fz_sort_i32
#else
typedef int64_t element;
#define SORT fz_sort_i64
#endif

#if defined(FZ_F32) || defined(FZ_I32)
typedef uint32_t __attribute__((may_alias)) key;
#else
typedef uint64_t __attribute__((may_alias)) key;
#endif

#define LAST_KEY (~(key)0)
#define SIGN (~(LAST_KEY >> 1))

typedef struct __attribute__((may_alias)) { key by; int64_t place; } item;

/* `turn` has every bit set for a descending order, and otherwise none. */
static inline key key_of(element value, key turn) {
    key bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
#if defined(FZ_F32) || defined(FZ_F64)
    const key size = bits & ~SIGN, negative = -(bits >> (8 * sizeof bits - 1));
    return ((SIGN + ((size ^ negative) - negative)) | -(key)(value != value)) ^ turn;
#else
    return bits ^ SIGN ^ turn;
#endif
}
