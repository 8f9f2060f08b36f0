import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.util.Collection;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import org.apache.spark.SparkEnv;
import org.apache.spark.network.BlockTransferService;
import org.apache.spark.network.buffer.ManagedBuffer;
import org.apache.spark.network.buffer.NioManagedBuffer;
import org.apache.spark.network.shuffle.BlockFetchingListener;
import org.apache.spark.storage.BlockId;
import org.apache.spark.storage.BlockManagerId;
import org.apache.spark.storage.BlockManagerMaster;
import org.apache.spark.storage.StorageLevel;

/** Spark 1.5, whose block manager goes through NioBlockTransferService. */
final class NioTransport implements Transport {
  private static final String EXECUTOR = "blockwire";

  private final BlockTransferService service = SparkEnv.get().blockTransferService();
  private final BlockManagerMaster master = SparkEnv.get().blockManager().master();

  @Override
  public int port() {
    return service.port();
  }

  /** The service has no batched put, so these are messages in flight together. */
  @Override
  public CompletableFuture<?> put(
      InetSocketAddress to, Map<String, byte[]> blocks, StorageLevel level) {
    return CompletableFuture.allOf(blocks.entrySet().stream()
        .map(block -> Transport.toJava(service.uploadBlock(
            to.getHostString(), to.getPort(), EXECUTOR, BlockId.apply(block.getKey()),
            new NioManagedBuffer(ByteBuffer.wrap(block.getValue())), level)))
        .toArray(CompletableFuture<?>[]::new));
  }

  @Override
  public CompletableFuture<Map<String, ByteBuffer>> get(
      InetSocketAddress from, Collection<String> names) {
    CompletableFuture<Map<String, ByteBuffer>> result = new CompletableFuture<>();
    Map<String, ByteBuffer> blocks = new HashMap<>();
    BlockFetchingListener listener = new BlockFetchingListener() {
      @Override
      public void onBlockFetchSuccess(String name, ManagedBuffer data) {
        try {
          blocks.put(name, data.nioByteBuffer());
        } catch (IOException e) {
          result.completeExceptionally(e);
        }
        if (blocks.size() == names.size()) {
          result.complete(blocks);
        }
      }

      @Override
      public void onBlockFetchFailure(String name, Throwable cause) {
        result.completeExceptionally(cause);
      }
    };
    service.fetchBlocks(
        from.getHostString(), from.getPort(), EXECUTOR, names.toArray(new String[0]), listener);
    return result;
  }

  @Override
  public void register(InetSocketAddress executor) {
    BlockManagerId id =
        BlockManagerId.apply(EXECUTOR, executor.getHostString(), executor.getPort());
    master.registerBlockManager(id, Integer.MAX_VALUE, master.driverEndpoint());
  }
}
