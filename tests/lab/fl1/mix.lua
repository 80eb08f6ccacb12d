-- Several kinds of hot data at once, some private to each worker and some shared. ../fl2/src/mix.rs does the same in
-- Pingora. The environment's MIX lists the parts, as KIND:BYTES:LINES, where a request reads LINES of each at random.

local bit = require("bit")
local ffi = require("ffi")
local new_table = require("table.new")

local band, bxor, lshift, rshift, tobit = bit.band, bit.bxor, bit.lshift, bit.rshift, bit.tobit
local byte, floor = string.byte, math.floor

local LINE, WORDS_IN_LINE = 64, 8
-- A table with one element takes this much of the heap, with its slot in an array.
local TABLE_BYTES = 104
-- The zone's own structures lie before this.
local ZONE_OFFSET = 1048576

local mix = {}
local parts, state = {}, 1

local function xorshift(x)
    x = bxor(x, lshift(x, 13))
    x = bxor(x, rshift(x, 17))
    return bxor(x, lshift(x, 5))
end

-- What each look-up reads is 0, so adding it changes nothing but makes the next one wait.
local function read_tables(x, data, count, look_ups)
    for _ = 1, look_ups do
        x = xorshift(x)
        x = tobit(x + data[band(x, 0x7fffffff) % count + 1][1])
    end
    return x
end

local function read_string(x, data, count, look_ups)
    for _ = 1, look_ups do
        x = xorshift(x)
        x = tobit(x + byte(data, band(x, 0x7fffffff) % count * LINE + 1))
    end
    return x
end

local function read_array(x, data, count, look_ups)
    for _ = 1, look_ups do
        x = xorshift(x)
        x = tobit(x + data[band(x, 0x7fffffff) % count * WORDS_IN_LINE])
    end
    return x
end

local function count_in_zone(x, zone, _, times)
    for _ = 1, times do
        zone:incr("requests", 1, 0)
    end
    return x
end

local function array(bytes)
    return ffi.new("double[?]", bytes / WORDS_IN_LINE)
end

-- Look-ups through the dictionary would touch a size that is not known, so its one value is read in place.
local function inside_zone(bytes)
    assert(ngx.shared.planted:set("zeros", string.rep("\0", ZONE_OFFSET + bytes)))
    for line in io.lines("/proc/self/maps") do
        local first, last = line:match("^(%x+)-(%x+) rw.s")
        if first and tonumber(last, 16) - tonumber(first, 16) == ngx.shared.planted:capacity() then
            return ffi.cast("double *", tonumber(first, 16) + ZONE_OFFSET)
        end
    end
end

local function plant_tables(part)
    part.count, part.look_ups = floor(part.bytes / TABLE_BYTES), floor(part.look_ups * LINE / TABLE_BYTES)
    local data = new_table(part.count, 0)
    for i = 1, part.count do
        data[i] = { 0 * i }
    end
    return data
end

-- Each kind has the function that reads it, and makes its data either before the workers fork or in each of them.
local KINDS = {
    tables = { read = read_tables, in_worker = plant_tables },
    strings = { read = read_string, in_worker = function(part) return string.rep("\0", part.bytes) end },
    private = { read = read_array, in_worker = function(part) return array(part.bytes) end },
    forked = { read = read_array, before_fork = function(part) return array(part.bytes) end },
    shared = { read = read_array, before_fork = function(part) return inside_zone(part.bytes) end },
    counter = { read = count_in_zone, before_fork = function() return ngx.shared.planted end },
}

local function plant(moment)
    for _, part in ipairs(parts) do
        part.data = part.kind[moment] and part.kind[moment](part) or part.data
    end
end

function mix.before_fork()
    for kind, bytes, lines in (os.getenv("MIX") or ""):gmatch("(%a+):(%d+):(%d+)") do
        local part = { kind = assert(KINDS[kind]), bytes = tonumber(bytes), look_ups = tonumber(lines) }
        part.count = floor(part.bytes / LINE)
        parts[#parts + 1] = part
    end
    plant("before_fork")
end

function mix.in_worker()
    state = ngx.worker.pid()
    plant("in_worker")
end

function mix.serve()
    for _, part in ipairs(parts) do
        state = part.kind.read(state, part.data, part.count, part.look_ups)
    end
end

return mix
