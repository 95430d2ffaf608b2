//! Rows in ClickHouse's RowBinary format, inside its checksummed, compressed blocks.
//!
//! Old and current engines both read these, and neither mistakes half a row for a whole one when
//! a connection breaks.

use anyhow::Result;

use super::client::Client;
use super::schema::Table;
use crate::recording::{Pod, Request};

const ZSTD_METHOD: u8 = 0x90;
const BLOCK_HEADER_BYTES: usize = 9;
const BLOCK_BYTES: usize = 1 << 20;
const COMPRESSION_LEVEL: i32 = 1;

/// Every request makes a part on the server, so they are large: most tables need one a recording.
const REQUEST_PLAIN_BYTES: usize = 64 << 20;

pub(super) trait Value {
    fn encode(&self, out: &mut Vec<u8>);
}

macro_rules! little_endian {
    ($($number:ty),*) => {$(
        impl Value for $number {
            fn encode(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}

little_endian!(u8, u32, u64, i64, f64);

impl Value for &str {
    fn encode(&self, out: &mut Vec<u8>) {
        self.as_bytes().encode(out);
    }
}

impl<T: Value> Value for &[T] {
    fn encode(&self, out: &mut Vec<u8>) {
        let mut length = self.len();
        while length >= 0x80 {
            out.push(length as u8 | 0x80);
            length >>= 7;
        }
        out.push(length as u8);
        self.iter().for_each(|value| value.encode(out));
    }
}

impl Value for Pod {
    fn encode(&self, out: &mut Vec<u8>) {
        self.labels().iter().for_each(|(_, label)| label.encode(out));
    }
}

impl Value for Request {
    fn encode(&self, out: &mut Vec<u8>) {
        for text in [&self.trace_id, &self.span_id, &self.endpoint] {
            text.as_deref().unwrap_or_default().encode(out);
        }
        Vec::from_iter(self.context.keys().map(String::as_str)).as_slice().encode(out);
        Vec::from_iter(self.context.values().map(String::as_str)).as_slice().encode(out);
    }
}

/// The values of several columns, encoded once for many rows.
pub(super) struct Encoded(Vec<u8>);

impl Encoded {
    pub(super) fn new(values: &[&dyn Value]) -> Self {
        let mut bytes = Vec::new();
        values.iter().for_each(|value| value.encode(&mut bytes));
        Self(bytes)
    }
}

impl Value for Encoded {
    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.0);
    }
}

/// Sends rows to one table. The last ones go with [`Insert::finish`].
pub(super) struct Insert<'a> {
    client: &'a Client,
    has_groups: Vec<bool>,
    statement: String,
    plain: Vec<u8>,
    blocks: Vec<u8>,
    blocks_plain_bytes: usize,
    sent_bytes: u64,
}

impl<'a> Insert<'a> {
    pub(super) fn new(client: &'a Client, table: &Table) -> Result<Self> {
        let has_groups = table.has_groups(client)?;
        let columns: Vec<_> = table.columns(&has_groups).map(|(name, _)| *name).collect();
        let into = format!("{} ({})", client.table(table.name), columns.join(", "));
        Ok(Self {
            client,
            has_groups,
            statement: format!("INSERT INTO {into} FORMAT RowBinary"),
            plain: Vec::new(),
            blocks: Vec::new(),
            blocks_plain_bytes: 0,
            sent_bytes: 0,
        })
    }

    /// The values must be in the order, and of the types, of the table's columns. `added` are
    /// those of each group of columns that the first release lacks.
    pub(super) fn row(&mut self, values: &[&dyn Value], added: &[&dyn Value]) -> Result<()> {
        values
            .iter()
            .chain(added.iter().zip(&self.has_groups).filter(|(_, has)| **has).map(|it| it.0))
            .for_each(|value| value.encode(&mut self.plain));
        if self.plain.len() >= BLOCK_BYTES {
            self.close_block()?;
        }
        if self.blocks_plain_bytes >= REQUEST_PLAIN_BYTES {
            self.send()?;
        }
        Ok(())
    }

    /// Returns the bytes that went over the wire.
    pub(super) fn finish(mut self) -> Result<u64> {
        if !self.plain.is_empty() {
            self.close_block()?;
        }
        if !self.blocks.is_empty() {
            self.send()?;
        }
        Ok(self.sent_bytes)
    }

    fn close_block(&mut self) -> Result<()> {
        let compressed = zstd::bulk::compress(&self.plain, COMPRESSION_LEVEL)?;
        let mut block = vec![ZSTD_METHOD];
        u32::try_from(BLOCK_HEADER_BYTES + compressed.len())?.encode(&mut block);
        u32::try_from(self.plain.len())?.encode(&mut block);
        block.extend(compressed);
        // ClickHouse stores the two halves of the hash in the other order.
        self.blocks.extend(cityhash_rs::cityhash_102_128(&block).rotate_right(64).to_le_bytes());
        self.blocks.extend(block);
        self.blocks_plain_bytes += self.plain.len();
        self.plain.clear();
        Ok(())
    }

    fn send(&mut self) -> Result<()> {
        self.client.insert(&self.statement, &self.blocks)?;
        self.sent_bytes += self.blocks.len() as u64;
        self.blocks.clear();
        self.blocks_plain_bytes = 0;
        Ok(())
    }
}
