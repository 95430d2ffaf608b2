import java.io.IOException;
import java.util.List;
import java.util.Random;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.lucene.document.Field;
import org.apache.lucene.document.TextField;
import org.apache.lucene.index.DirectoryReader;
import org.apache.lucene.index.IndexWriter;
import org.apache.lucene.index.IndexWriterConfig;
import org.apache.lucene.index.Term;
import org.apache.lucene.search.BooleanClause;
import org.apache.lucene.search.BooleanQuery;
import org.apache.lucene.search.IndexSearcher;
import org.apache.lucene.search.PhraseQuery;
import org.apache.lucene.search.PrefixQuery;
import org.apache.lucene.search.Query;
import org.apache.lucene.search.ScoreDoc;
import org.apache.lucene.search.TermQuery;
import org.apache.lucene.store.ByteBuffersDirectory;
import org.apache.lucene.store.Directory;

/** Searches an index in memory for words, phrases and prefixes. */
final class Lucene implements Workload {
  private static final String FIELD = "text";
  private static final int DOCUMENTS = 30_000;
  private static final int WORDS_PER_DOCUMENT = 60;
  private static final int VOCABULARY = 20_000;

  private final IndexSearcher searcher;

  Lucene(String[] arguments) throws IOException {
    Random random = new Random(1);
    Directory directory = new ByteBuffersDirectory();
    try (IndexWriter writer = new IndexWriter(directory, new IndexWriterConfig())) {
      for (int index = 0; index < DOCUMENTS; index++) {
        Stream<String> words = Stream.generate(() -> word(random)).limit(WORDS_PER_DOCUMENT);
        String text = words.collect(Collectors.joining(" "));
        writer.addDocument(List.of(new TextField(FIELD, text, Field.Store.NO)));
      }
    }
    searcher = new IndexSearcher(DirectoryReader.open(directory));
    searcher.setQueryCache(null);
  }

  /** As in real text, a word's frequency is about the inverse of its rank. */
  private static String word(Random random) {
    return "w" + (int) Math.pow(VOCABULARY, random.nextDouble());
  }

  private static Query words(BooleanClause.Occur occur, Random random) {
    BooleanQuery.Builder query = new BooleanQuery.Builder();
    for (int index = 0; index < 3; index++) {
      query.add(new TermQuery(new Term(FIELD, word(random))), occur);
    }
    return query.build();
  }

  @Override
  public long step() throws IOException {
    Random random = new Random(2);
    long checksum = 0;
    for (int round = 0; round < 4; round++) {
      Query[] queries = {
        words(BooleanClause.Occur.SHOULD, random),
        words(BooleanClause.Occur.MUST, random),
        new PhraseQuery(FIELD, word(random), word(random)),
        new PrefixQuery(new Term(FIELD, "w" + (10 + random.nextInt(90)))),
      };
      for (Query query : queries) {
        for (ScoreDoc hit : searcher.search(query, 10).scoreDocs) {
          checksum = checksum * 31 + hit.doc;
        }
      }
    }
    return checksum;
  }
}
