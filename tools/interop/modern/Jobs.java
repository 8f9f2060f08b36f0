import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.spark.ShuffleDependency;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkEnv;
import org.apache.spark.api.java.JavaPairRDD;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.rdd.RDD;
import org.apache.spark.scheduler.SparkListener;
import org.apache.spark.scheduler.SparkListenerExecutorRemoved;
import org.apache.spark.scheduler.SparkListenerTaskEnd;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.storage.StorageLevel;
import scala.Tuple2;

/** Real jobs on two executors, whose shuffle goes through blockwire. */
final class Jobs extends SparkListener {
  private static final int MAPS = 8;
  private static final int KEYS = 4000;
  private static final int OUTAGE_MILLIS = 2000;

  private final JavaSparkContext context;
  private final Service service;
  private final AtomicInteger mapTasks = new AtomicInteger();
  private final AtomicInteger failedTasks = new AtomicInteger();
  private final Semaphore executorsRemoved = new Semaphore(0);

  private Jobs(JavaSparkContext context, Service service) {
    this.context = context;
    this.service = service;
    context.sc().addSparkListener(this);
  }

  /** Takes the binary, and Spark's settings for a login. With none, it runs every job. */
  public static void main(String[] arguments) throws Exception {
    List<String> login = Arrays.asList(arguments).subList(1, arguments.length);
    Path root = Path.of(System.getProperty("java.io.tmpdir"));
    Service service = new Service(arguments[0], root, login);
    SparkConf conf = configuration(service.port());
    login.forEach(setting -> conf.set(setting.split("=")[0], setting.split("=")[1]));
    try (JavaSparkContext context = new JavaSparkContext(conf)) {
      Jobs jobs = new Jobs(context, service);
      await("both executors to register", () -> service.metric("registered_executors") == 2);
      if (login.isEmpty()) {
        jobs.joinAdaptively();
        jobs.outliveServiceAndExecutors();
      } else {
        jobs.shuffleAfterLogin(login.size() > 2);
      }
    }
    if (login.isEmpty()) {
      conf.set("spark.dynamicAllocation.enabled", "true");
      try (JavaSparkContext context = new JavaSparkContext(conf)) {
        new Jobs(context, service).allocateDynamically();
      }
    }
    System.exit(0);
  }

  static SparkConf configuration(int port) {
    SparkConf conf = new SparkConf().setMaster("local-cluster[2,1,1024]").setAppName("interop");
    conf.set("spark.executor.extraClassPath", System.getenv("SPARK_HOME") + "/classes");
    conf.set("spark.shuffle.service.port", String.valueOf(port));
    """
        executor.extraJavaOptions=-XX:TieredStopAtLevel=1 -XX:+UseSerialGC
        executor.cores=1
        driver.host=127.0.0.1
        ui.enabled=false
        shuffle.service.enabled=true
        shuffle.readHostLocalDisk=false
        shuffle.service.removeShuffle=true
        shuffle.service.fetch.rdd.enabled=true
        shuffle.io.retryWait=1s
        shuffle.io.maxRetries=30
        network.maxRemoteBlockSizeFetchToMem=1m
        scheduler.minRegisteredResourcesRatio=1
        locality.wait=0
        dynamicAllocation.initialExecutors=2
        dynamicAllocation.executorIdleTimeout=2s
        dynamicAllocation.shuffleTracking.enabled=false
        sql.autoBroadcastJoinThreshold=-1
        sql.shuffle.partitions=40
        """.lines().map(line -> line.split("=", 2))
        .forEach(setting -> conf.set("spark." + setting[0], setting[1]));
    return conf;
  }

  @Override
  public void onTaskEnd(SparkListenerTaskEnd end) {
    mapTasks.addAndGet(end.taskType().equals("ShuffleMapTask") ? 1 : 0);
    failedTasks.addAndGet(end.taskInfo().successful() ? 0 : 1);
  }

  @Override
  public void onExecutorRemoved(SparkListenerExecutorRemoved removed) {
    executorsRemoved.release();
  }

  private void shuffleAfterLogin(boolean isEncrypted) throws Exception {
    checkSums(sums(), "a shuffle of small and large blocks");
    long encrypted = service.metric("encrypted_connections_total");
    require(encrypted == (isEncrypted ? service.metric("accepted_connections_total") : 0),
        encrypted + " connections were encrypted");
  }

  private void joinAdaptively() throws Exception {
    SparkSession session = SparkSession.builder().getOrCreate();
    Dataset<Row> join = session.sql("SELECT count(*), sum(a.id + b.id) FROM range(0, 400000, 1, 8)"
        + " a JOIN range(0, 1000, 1, 8) b ON a.id % 1000 = b.id");
    Row row = join.collectAsList().get(0);
    require(row.getLong(0) == 400_000 && row.getLong(1) == 399_999L * 200_000 + 400 * 499_500,
        "the join gave " + row);
    require(join.queryExecution().executedPlan().toString().contains("coalesced"), "no AQE");
    require(service.metric("blocks_total") > service.metric("chunks_total"), "no batch came");
    passed("a SQL join with adaptive execution, fetched in batches");
  }

  /** Once the executors that wrote a shuffle are gone, only the service can supply it. */
  private void allocateDynamically() throws Exception {
    JavaRDD<String> cached = context.parallelize(List.of(0, 1, 2, 3), 4)
        .map(ignored -> SparkEnv.get().executorId()).persist(StorageLevel.DISK_ONLY());
    final List<String> writers = cached.collect();
    JavaPairRDD<Integer, Long> sums = sums();
    sums.count();
    await("idle executors to be released", () -> executors().isEmpty());
    checkSums(sums, "dynamic allocation releases the executors, and their shuffle is still read");
    require(cached.collect().equals(writers), "cached blocks were computed again");
    passed("their cached RDD blocks are still read");
    requireMapTasks(MAPS);
  }

  private void outliveServiceAndExecutors() throws Exception {
    JavaPairRDD<Integer, Long> sums = sums();
    sums.count();
    context.sc().listenerBus().waitUntilEmpty();
    final int mapTasksRun = mapTasks.get();

    service.close();
    CompletableFuture<Long> count = CompletableFuture.supplyAsync(sums::count);
    Thread.sleep(OUTAGE_MILLIS);
    require(!count.isDone(), "the job has not needed the service");
    service.start();
    require(count.join() == KEYS, "the count is wrong");
    checkSums(sums, "the service is killed, and a job that runs meanwhile ends well");

    List<ProcessHandle> victims = executors();
    require(victims.size() == 2, "there are " + victims.size() + " executors");
    victims.forEach(ProcessHandle::destroyForcibly);
    executorsRemoved.acquire(2);
    checkSums(sums, "the executors are killed, and their shuffle is still read");
    requireMapTasks(mapTasksRun);

    int shuffle = shuffleOf(sums.rdd());
    context.sc().cleaner().get().doCleanupShuffle(shuffle, true);
    await("the removal", () -> service.metric("removed_files_total") >= 2 * MAPS);
    try (var files = Files.walk(Path.of(System.getProperty("java.io.tmpdir")))) {
      require(files.noneMatch(file -> file.toString().matches(".*/shuffle_" + shuffle + "_.*data")),
          "a removed shuffle has left data");
    }
    passed("a shuffle of executors that are gone is removed");
  }

  private static int shuffleOf(RDD<?> rdd) {
    return rdd.dependencies().head() instanceof ShuffleDependency<?, ?, ?> shuffle
        ? shuffle.shuffleId() : shuffleOf(rdd.dependencies().head().rdd());
  }

  private void requireMapTasks(int count) throws Exception {
    context.sc().listenerBus().waitUntilEmpty();
    require(mapTasks.get() == count && failedTasks.get() == 0,
        (mapTasks.get() - count) + " map tasks ran again, and " + failedTasks + " tasks failed");
    passed("no task has failed, and no map task has run again");
  }

  /** One key in 500 has so much that its blocks are streamed. */
  private JavaPairRDD<Integer, Long> sums() {
    List<Integer> rows = IntStream.range(0, KEYS * MAPS).boxed().toList();
    return context.parallelize(rows, MAPS).mapToPair(row -> new Tuple2<>(row % KEYS, value(row)))
        .groupByKey(10).mapValues(values -> {
          long sum = 0;
          for (byte[] value : values) {
            sum += Arrays.hashCode(value);
          }
          return sum;
        });
  }

  private static byte[] value(int row) {
    byte[] value = new byte[row % 500 == 0 ? 100_000 : 20];
    new Random(row).nextBytes(value);
    return value;
  }

  private void checkSums(JavaPairRDD<Integer, Long> sums, String what) throws Exception {
    long before = service.metric("bytes_total");
    Map<Integer, Long> expected = IntStream.range(0, KEYS * MAPS).boxed().collect(
        Collectors.toMap(row -> row % KEYS, row -> (long) Arrays.hashCode(value(row)), Long::sum));
    require(expected.equals(sums.collectAsMap()), "the sums are wrong");
    long served = service.metric("bytes_total") - before;
    require(served > 0 && service.metric("failures_total") == 0, "the service has not served it");
    passed(what + " (" + served + " bytes)");
  }

  private static List<ProcessHandle> executors() {
    return ProcessHandle.current().children()
        .filter(child -> child.info().command().orElse("").endsWith("java")).toList();
  }

  private static void await(String what, Callable<Boolean> holds) throws Exception {
    for (int tries = 0; !holds.call(); tries++) {
      require(tries < 1200, "waited in vain for " + what);
      Thread.sleep(50);
    }
  }

  static void require(boolean holds, String otherwise) {
    if (!holds) {
      throw new AssertionError(otherwise);
    }
  }

  static void passed(String check) {
    System.out.println("  ok  " + check);
  }
}
