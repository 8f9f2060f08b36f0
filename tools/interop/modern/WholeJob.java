import java.nio.file.Path;
import java.util.List;
import java.util.stream.IntStream;
import org.apache.spark.api.java.JavaSparkContext;
import scala.Tuple2;

/** Times a job of 200 maps and 200 reducers, through each service in turn. */
final class WholeJob {
  private WholeJob() {}

  /** Takes the binary. */
  public static void main(String[] arguments) throws Exception {
    Path root = Path.of(System.getProperty("java.io.tmpdir"));
    int ours = new Service(arguments[0], root, List.of()).port();
    System.out.printf("A whole job: %.1f s with blockwire, %.1f s with Spark's service%n",
        seconds(ours), seconds(SparkService.start()));
    System.exit(0);
  }

  /** The faster of two runs. */
  private static double seconds(int port) {
    long best = Long.MAX_VALUE;
    try (JavaSparkContext context = new JavaSparkContext(
        Jobs.configuration(port).remove("spark.executor.extraJavaOptions"))) {
      for (int run = 0; run < 2; run++) {
        long start = System.nanoTime();
        long keys = context.parallelize(IntStream.range(0, 200).boxed().toList(), 200)
            .flatMapToPair(map -> IntStream.range(0, 10_000)
                .mapToObj(row -> new Tuple2<>(row, map)).iterator())
            .groupByKey(200).count();
        Jobs.require(keys == 10_000, "the count is wrong");
        best = Math.min(best, System.nanoTime() - start);
      }
    }
    return best / 1e9;
  }
}
