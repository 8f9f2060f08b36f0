# shellcheck shell=bash
# What the scripts here share: installing Java 8 and Spark under target/, and starting the driver.

interop=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck disable=SC2034 # for the scripts that source this one
releases=(1.0.2 1.1.1 1.5.2)
jdk=${JAVA8_HOME:-$interop/target/jdk}

scratch=$(mktemp -d)
clean_up() {
  for job in $(jobs -p); do kill "$job" 2>/dev/null || true; done
  wait
  rm -rf "$scratch"
}
trap clean_up EXIT

# Spark logs exceptions in the ordinary course of things, so its log is shown only after a failure.
log=$scratch/log
fail_with_log() {
  grep -Ev $'^\tat (scala|java|org)' "$log" | tail -n 200 >&2
  exit 1
}

maven() {
  mvn --batch-mode --quiet --file "$interop/pom.xml" "$@" >&2
}

# build RELEASE: compiles the driver against that Spark, and sets `driver` to the command that starts it.
build() {
  local release=$1 built=$interop/target/$1 transport=since-1.2 dialect=1.1
  case $release in
    1.0.*) transport=before-1.2 dialect=1.0 ;;
    1.1.*) transport=before-1.2 ;;
  esac

  # Scala 2.10 does not run on later releases of Java.
  if [[ ! -x $jdk/bin/javac && -z ${JAVA8_HOME:-} ]]; then
    micromamba create --quiet --yes --prefix "$jdk" --channel conda-forge openjdk=8 >&2
  fi
  if [[ ! $built/classpath -nt $interop/pom.xml ]]; then
    maven dependency:build-classpath -Dspark.version="$release" -Dmdep.outputFile="$built/classpath"
    touch "$built/classpath"
  fi
  # Spark's own jars have missing annotations and class path entries, hence the two exceptions.
  "$jdk/bin/javac" -Xlint:all,-classfile,-path -Werror -proc:none -d "$built" \
    -cp "$(<"$built/classpath")" "$interop"/src/{common,"$transport"}/*.java

  # shellcheck disable=SC2034
  driver=(env SPARK_LOCAL_IP=127.0.0.1 TMPDIR="$scratch"
    "$jdk/bin/java" -Xms2g -Xmx2g -Djava.net.preferIPv4Stack=true -Djava.io.tmpdir="$scratch"
    -Dspark.storage.memoryFraction=0.2 -Dlog4j.configuration="file:$interop/log4j.properties"
    -Ddialect="$dialect" -cp "$built:$(<"$built/classpath")" Driver)
}
