std = "luajit"
max_line_length = 120
files["tests/lab/fl1"] = { std = "ngx_lua" }
files["tests/lab/load.lua"] = { globals = { "init", "request", "delay", "done" }, read_globals = { "wrk" } }
