# shellcheck shell=bash
# What the scripts here share: installing the peers, and compiling the Netty one.

bench=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

# install PACKAGE...: those of Debian's packages that are missing.
install() {
  dpkg --status "$@" >/dev/null 2>&1 && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
}

maven() {
  mvn --batch-mode --quiet --file "$bench/netty/pom.xml" "$@" >&2
}

build_netty() {
  local built=$bench/target/netty
  [[ $built/jars -nt $bench/netty/pom.xml ]] || maven dependency:copy-dependencies -DoutputDirectory="$built/jars"
  # Spark's own jars have missing annotations and class path entries, hence the two exceptions.
  javac -Xlint:all,-classfile,-path -Werror -proc:none -cp "$built/jars/*" -d "$built/classes" "$bench"/netty/*.java
}
