#!/bin/sh
# Builds Debian's source of NGINX in several ways, and leaves each program stripped, as FOLDER/NAME.
# Usage: build-nginx.sh FOLDER [NAME]
set -eu
only=${2:-}
mkdir -p "$1/sources"
cd "$1/sources"

# apt gets private lists of source packages, so that the system's settings stay as they are.
fetch() {
    mkdir -p lists/partial parts
    sed 's/^Types: deb$/Types: deb-src/; /^$/q' /etc/apt/sources.list.d/debian.sources >parts/debian.sources
    set -- -qq -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts="$PWD/parts" \
        -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD/cache"
    apt-get "$@" update
    for package in nginx libnginx-mod-http-lua luajit2; do
        apt-get "$@" source --download-only --tar-only "$package"
        mkdir -p "$package"
        tar -xf "$package"_*.orig.tar.?z -C "$package" --strip-components 1
    done
    # The next release of Debian has an NGINX with QUIC.
    sed -i 's/^Suites:.*/Suites: trixie/' parts/debian.sources
    apt-get "$@" update
    mkdir -p later
    (cd later && apt-get "$@" source --download-only --tar-only nginx && tar -xf nginx_*.orig.tar.gz --strip-components 1)
    touch fetched
}

# Takes a name, a compiler, its flags for compiling and linking, and then flags for configure. `source` is the folder.
build() {
    name=$1 compiler=$2 flags=$3
    shift 3
    if [ -e "../$name" ] || [ "${only:-$name}" != "$name" ]; then
        return 0
    fi
    echo "Building $name"
    (
        cd "$source"
        CFLAGS="$flags -w" ./configure --builddir="../$name" --with-cc="$compiler" --with-ld-opt="$flags -Wl,-E" \
            --with-stream --with-http_v2_module --without-http_gzip_module --without-http_fastcgi_module \
            --without-http_scgi_module --without-http_uwsgi_module --without-http_grpc_module "$@"
        make -j "$(nproc)" -f "../$name/Makefile" binary
    ) >"$name.log" 2>&1 || { tail "$name.log"; exit 1; }
    strip -o "../$name" "$name/nginx"
}

[ -e fetched ] || fetch
source=later
build quic gcc -O2 --with-http_ssl_module --with-http_v3_module
source=nginx
build gcc-O3 gcc "-O3 -g" --with-http_ssl_module
[ "$only" != gcc-O3 ] || exit 0
build clang-O2 clang -O2 --with-http_ssl_module
build gcc-lto gcc "-O2 -flto" --with-http_ssl_module
# Debian leaves crypt out of musl, and NGINX needs it only for passwords.
touch crypt.h
build musl musl-gcc "-O2 -I.." --without-http_auth_basic_module --without-pcre --without-http_rewrite_module

# OpenResty compiles with these flags. LuaJIT is linked statically, as some of its users do.
make -s -C luajit2/src -j "$(nproc)" libluajit.a >/dev/null
export LUAJIT_LIB="$PWD/luajit2/src" LUAJIT_INC="$PWD/luajit2/src"
ln -sf libluajit.a "$LUAJIT_LIB/libluajit-5.1.a"
build openresty gcc "-O2 -fno-pie -no-pie" --with-http_ssl_module --add-module=../libnginx-mod-http-lua
