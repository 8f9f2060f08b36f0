# shellcheck shell=bash
# What the scripts here share: installing Spark 3.5 or 4 under target/, and compiling against it.

modern=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=tools/interop/common.sh
source "$modern/../common.sh"
# shellcheck disable=SC2034 # for the scripts that source this one
releases=(3.5.10 4.3.0)

maven() {
  mvn --batch-mode --quiet --file "$modern/pom.xml" "$@" >&2
}

# build RELEASE: sets `java` to the command that runs one of the classes here on that Spark.
build() {
  local home=$interop/target/$1 scala=2.13
  [[ $1 != 3.* ]] || scala=2.12
  if [[ ! $home/RELEASE -nt $modern/pom.xml ]]; then
    maven dependency:copy-dependencies -Dspark.version="$1" -Dscala.version=$scala -DoutputDirectory="$home/jars"
    # With this file, Spark starts its executors from jars/.
    touch "$home/RELEASE"
  fi
  rm -rf "$home/work"
  # Spark's own jars have missing annotations and class path entries, hence the two exceptions.
  javac -Xlint:all,-classfile,-path -Werror -proc:none -d "$home/classes" -cp "$home/jars/*" "$modern"/*.java

  # shellcheck disable=SC2034
  java=(env SPARK_HOME="$home" SPARK_SCALA_VERSION="$scala" SPARK_LOCAL_IP=127.0.0.1
    java -Xmx1g -XX:+UseParallelGC -Djava.io.tmpdir="$scratch" -Dio.netty.tryReflectionSetAccessible=true
    --add-opens=java.base/{java.{lang,lang.invoke,net,nio,util},sun.{nio.ch,util.calendar},jdk.internal.{misc,ref}}"=ALL-UNNAMED"
    -Dlog4j2.configurationFile="$modern/log4j2.properties" -cp "$home/classes:$home/jars/*")
}
