-- Hot data of a known size and shape, for checking the miss curve. ../fl2/src/hot.rs plants the same in Pingora.

local bit = require("bit")
local ffi = require("ffi")
local new_table = require("table.new")

local band, bxor, lshift, rshift, tobit = bit.band, bit.bxor, bit.lshift, bit.rshift, bit.tobit
local exp, floor, log, max = math.exp, math.floor, math.log, math.max

local LINE, LOOK_UPS, SCANNED_WORDS = 64, 300, 8192
-- A table with one element takes this much of the heap. A look-up reads its array's address, its size, and the element.
local TABLE_BYTES, TOUCHED_OFFSETS = 96, { 16, 48, 72 }
local SLOT_BYTES = 8
-- A sparse layout uses the first word of one line in five.
local SPARSE_WORDS = 40

local hot = {}
local state, position = 1, 0
local data, count, serve

local function xorshift(x)
    x = bxor(x, lshift(x, 13))
    x = bxor(x, rshift(x, 17))
    return bxor(x, lshift(x, 5))
end

-- Each element is 0, so adding it changes nothing but makes the next look-up wait for this one.
local function chase()
    local x = state
    for _ = 1, LOOK_UPS do
        x = xorshift(x)
        x = tobit(x + data[band(x, 0x7fffffff) % count + 1][1])
    end
    state = x
end

-- Rank r is looked up in proportion to 1/r. The multiplier spreads the popular ranks through the heap.
local function zipf()
    local x, scale = state, log(count) / 0x80000000
    for _ = 1, LOOK_UPS do
        x = xorshift(x)
        x = tobit(x + data[floor(exp(band(x, 0x7fffffff) * scale)) * 1000003 % count + 1][1])
    end
    state = x
end

local function sparse()
    local x = state
    for _ = 1, LOOK_UPS do
        x = xorshift(x)
        x = tobit(x + data[band(x, 0x7fffffff) % count * SPARSE_WORDS])
    end
    state = x
end

local function scan()
    local sum = 0
    for i = position + 1, position + SCANNED_WORDS do
        sum = sum + data[i]
    end
    position = (position + SCANNED_WORDS + sum) % count
end

-- The memory that look-ups touch, counted from where the allocator really put the tables.
local function touched_bytes()
    local seen, lines = {}, 0
    for i = 1, count do
        local address = tonumber(("%p"):format(data[i]))
        for _, offset in ipairs(TOUCHED_OFFSETS) do
            local line = floor((address + offset) / LINE)
            lines = lines + (seen[line] and 0 or 1)
            seen[line] = true
        end
    end
    return lines * LINE + count * SLOT_BYTES
end

local function plant_tables(bytes, cold_bytes, is_scattered)
    count = max(1, floor(bytes / (SLOT_BYTES + TABLE_BYTES)))
    local cold_count = floor(cold_bytes / (SLOT_BYTES + TABLE_BYTES))
    local cold, placed = new_table(cold_count, 0), 0
    data = new_table(count, 0)
    for i = 1, count do
        data[i] = { 0 * i }
        for _ = placed + 1, is_scattered and floor(cold_count * i / count) or 0 do
            placed = placed + 1
            cold[placed] = { 0 * i }
        end
    end
    for i = placed + 1, cold_count do
        cold[i] = { 0 * i }
    end
    hot.cold = cold
    return touched_bytes()
end

-- Returns the bytes that are hot.
function hot.plant(shape, bytes, cold_bytes)
    local planted = bytes
    if shape == "scan" then
        count, serve = floor(bytes / SLOT_BYTES / SCANNED_WORDS) * SCANNED_WORDS, scan
        data = new_table(count, 0)
        for i = 1, count do
            data[i] = 0
        end
    elseif shape == "sparse" then
        count, serve = floor(bytes / LINE), sparse
        data = ffi.new("double[?]", count * SPARSE_WORDS)
    else
        serve = shape == "zipf" and zipf or chase
        planted = plant_tables(bytes, cold_bytes, shape == "scattered")
    end
    collectgarbage()
    return planted
end

function hot.serve()
    serve()
end

return hot
