import java.util.Map;
import java.util.concurrent.Callable;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** One connection of the load on Kafka. */
final class Producer {
  private static final int RECORD_BYTES = 200;

  private Producer() {}

  /** Each call sends one record, and waits until the broker has it. */
  static Callable<?> to(String address) {
    Map<String, Object> settings = Map.of("bootstrap.servers", address, "linger.ms", 0);
    KafkaProducer<byte[], byte[]> producer =
        new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
    return () -> producer.send(new ProducerRecord<>("events", new byte[RECORD_BYTES])).get();
  }
}
