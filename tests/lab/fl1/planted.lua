-- Routes whose cost is known in advance, for checking the profiler.

local ffi = require("ffi")

ffi.cdef([[
char *mmap(void *address, size_t length, int protection, int flags, int fd, long offset);
int munmap(void *address, size_t length);
]])

local PAGE, READ_WRITE, PRIVATE_ANONYMOUS = 4096, 0x3, 0x22

local planted = {}

local function touch(pages, first, last)
    for page = first, last do
        pages[page * PAGE] = 1
    end
end

-- Takes exactly 37 page faults: 20 before a wait and 17 after it.
function planted.fault_around_a_wait()
    local pages = ffi.C.mmap(nil, 37 * PAGE, READ_WRITE, PRIVATE_ANONYMOUS, -1, 0)
    touch(pages, 0, 19)
    ngx.sleep(0.002)
    touch(pages, 20, 36)
    ffi.C.munmap(pages, 37 * PAGE)
end

local function three_parts(x)
    for _ = 1, 150000 do
        x = (x * 75 + 74) % 65537
    end
    return x
end

local function one_part(x)
    for _ = 1, 50000 do
        x = (x * 75 + 74) % 65537
    end
    return x
end

-- Spends three quarters of its arithmetic in one function and, after yielding, a quarter in another.
function planted.split()
    local x = three_parts(1)
    ngx.sleep(0.001)
    x = one_part(x)
    return x
end

return planted
