import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import org.apache.spark.SparkEnv;
import org.apache.spark.network.BufferMessage;
import org.apache.spark.network.ConnectionManagerId;
import org.apache.spark.storage.BlockId;
import org.apache.spark.storage.BlockManagerId;
import org.apache.spark.storage.BlockMessage;
import org.apache.spark.storage.BlockMessageArray;
import org.apache.spark.storage.GetBlock;
import org.apache.spark.storage.PutBlock;
import org.apache.spark.storage.StorageLevel;
import scala.Option;
import scala.collection.JavaConversions;
import scala.concurrent.Future;

/** Spark 1.0 and 1.1, whose block manager talks to its ConnectionManager directly. */
final class NioTransport implements Transport {
  private final SparkEnv env = SparkEnv.get();

  @Override
  public int port() {
    return env.blockManager().blockManagerId().port();
  }

  @Override
  public CompletableFuture<?> put(
      InetSocketAddress to, Map<String, byte[]> blocks, StorageLevel level) {
    List<BlockMessage> puts = new ArrayList<>();
    blocks.forEach((name, data) -> puts.add(
        BlockMessage.fromPutBlock(
            new PutBlock(BlockId.apply(name), ByteBuffer.wrap(data), level))));
    return send(to, puts);
  }

  @Override
  public CompletableFuture<Map<String, ByteBuffer>> get(
      InetSocketAddress from, Collection<String> names) {
    List<BlockMessage> gets = new ArrayList<>();
    names.forEach(name -> gets.add(BlockMessage.fromGetBlock(new GetBlock(BlockId.apply(name)))));
    return send(from, gets).thenApply(ack -> {
      Map<String, ByteBuffer> blocks = new HashMap<>();
      BlockMessageArray gots = BlockMessageArray.fromBufferMessage(ack);
      for (BlockMessage got : JavaConversions.seqAsJavaList(gots.blockMessages())) {
        blocks.put(got.getId().name(), got.getData());
      }
      return blocks;
    });
  }

  @Override
  public void register(InetSocketAddress executor) {
    BlockManagerId id =
        BlockManagerId.apply("blockwire", executor.getHostString(), executor.getPort(), 0);
    env.blockManager().master()
        .registerBlockManager(id, Integer.MAX_VALUE, env.actorSystem().deadLetters());
  }

  private CompletableFuture<BufferMessage> send(InetSocketAddress to, List<BlockMessage> records) {
    Future<?> reply = env.connectionManager().sendMessageReliably(
        ConnectionManagerId.fromSocketAddress(to),
        new BlockMessageArray(JavaConversions.asScalaBuffer(records)).toBufferMessage());
    // Spark 1.0 wraps the ack in an Option, which is empty if the connection was lost.
    return Transport.toJava(reply)
        .thenApply(ack -> (BufferMessage) (ack instanceof Option ? ((Option<?>) ack).get() : ack));
  }
}
