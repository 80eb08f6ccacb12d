-- Routes whose cost is known in advance, for checking the profiler.

local ffi = require("ffi")

ffi.cdef([[
char *mmap(void *address, size_t length, int protection, int flags, int fd, long offset);
int munmap(void *address, size_t length);
int usleep(unsigned microseconds);
]])

local PAGE, READ_WRITE, PRIVATE_ANONYMOUS = 4096, 0x3, 0x22

local planted = {}

local function touch(pages, first, last)
    for page = first, last do
        pages[page * PAGE] = 1
    end
end

-- Takes exactly 37 page faults: 20 before a wait and 17 after it.
local function fault_around(wait, argument)
    local pages = ffi.C.mmap(nil, 37 * PAGE, READ_WRITE, PRIVATE_ANONYMOUS, -1, 0)
    touch(pages, 0, 19)
    wait(argument)
    touch(pages, 20, 36)
    ffi.C.munmap(pages, 37 * PAGE)
end

function planted.fault_around_a_wait()
    fault_around(ngx.sleep, 0.002)
end

local function fetch(address)
    local socket, host, port = ngx.socket.tcp(), address:match("(.+):(%d+)")
    assert(socket:connect(host, tonumber(port)))
    assert(socket:send("HEAD / HTTP/1.0\r\n\r\n"))
    assert(socket:receive("*a"))
    socket:close()
end

function planted.fault_around_a_fetch(address)
    fault_around(fetch, address)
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

-- Keeps its worker for some milliseconds.
function planted.hot_loop()
    local x = 1
    for _ = 1, 500000 do
        x = (x * 75 + 74) % 65537
    end
    return x
end

local function planted_regression(x, count)
    for _ = 1, count do
        x = (x * 75 + 74) % 65537
    end
    return x
end

-- Makes each proxied request dearer, as a bad release would.
function planted.regress(proxy, count)
    local access, x = proxy.access, 1
    if count > 0 then
        proxy.access = function()
            x = planted_regression(x, count)
            return access()
        end
    end
end

local function digest(text)
    local sum = 0
    for index = 1, #text do
        sum = (sum * 31 + text:byte(index)) % 65537
    end
    return sum
end

-- Does little itself. Nearly all of its time is in what it calls.
local function sign_request()
    local signature = digest(string.rep(ngx.var.uri, 2000))
    return signature
end

local function screen_request()
    local found = ngx.re.find(string.rep("a", 15) .. "!b", "^(a+)+b$", "jo")
    return found
end

-- Adds a slow function and a backtracking regex to each proxied request, as a bad deploy would.
function planted.deploy(proxy)
    local access = proxy.access
    proxy.access = function()
        ngx.ctx.signature = sign_request()
        ngx.ctx.is_suspect = screen_request()
        return access()
    end
end

-- Keeps its worker for this long.
function planted.rebuild_index(seconds)
    local x, deadline = 1, os.clock() + seconds
    while os.clock() < deadline do
        for _ = 1, 50000 do
            x = (x * 75 + 74) % 65537
        end
    end
    return x
end

-- Puts its worker to sleep for 30 ms, as a blocking client library would.
function planted.look_up_slowly()
    local result = ffi.C.usleep(30000)
    return result
end

-- From now on a timer keeps the worker for 40 ms in every 500.
function planted.stall_from_a_timer()
    ngx.timer.every(0.5, function()
        ngx.ctx.index = planted.rebuild_index(0.04)
    end)
end

local SLOTS, LOADS = 16384, 1500
local slots, position, rounds = nil, 0, nil

local function pointer_chase(at)
    for _ = 1, LOADS do
        at = slots[at * 16]
    end
    return at
end

local function arithmetic(x, count)
    for _ = 1, count do
        x = (x * 75 + 74) % 65537
    end
    return x
end

local function seconds_for(work, ...)
    local start = os.clock()
    for _ = 1, 2000 do
        position = work(position, ...) % SLOTS
    end
    return os.clock() - start
end

-- Spends as long on arithmetic as on following one cycle through 1 MiB.
function planted.halves()
    if not slots then
        slots = ffi.new("int32_t[?]", SLOTS * 16)
        for i = 0, SLOTS - 1 do
            slots[i * 16] = i
        end
        for i = SLOTS - 1, 1, -1 do
            local j = math.random(0, i - 1)
            slots[i * 16], slots[j * 16] = slots[j * 16], slots[i * 16]
        end
        rounds = math.ceil(2000 * seconds_for(pointer_chase) / seconds_for(arithmetic, 2000))
    end
    position = pointer_chase(position)
    local x = arithmetic(position, rounds)
    return x
end

return planted
