//! The kernel's `%p` extensions that show the bytes of an address.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::decode::put::Put;

const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

#[derive(Clone, Copy, Debug)]
pub enum Address {
    Ipv4,
    Ipv6,
    Socket { port: bool },
    Mac,
    Uuid { little_endian: bool },
}

impl Address {
    /// Parses the letters after `%p`. IPv6 is always shown in its short form.
    pub fn parse(extension: &[u8]) -> Option<Self> {
        Some(match extension {
            b"I4" | b"I4n" | b"I4b" => Self::Ipv4,
            b"I6" | b"I6c" => Self::Ipv6,
            [b'I', b'S', flags @ ..] => Self::Socket { port: flags.contains(&b'p') },
            b"M" => Self::Mac,
            b"U" | b"Ub" | b"UB" => Self::Uuid { little_endian: false },
            b"Ul" | b"UL" => Self::Uuid { little_endian: true },
            _ => return None,
        })
    }

    pub fn put(self, out: &mut Vec<u8>, bytes: &[u8]) -> Option<()> {
        match self {
            Self::Ipv4 => out.put_display(Ipv4Addr::from_octets(*bytes.first_chunk()?)),
            Self::Ipv6 => out.put_display(Ipv6Addr::from_octets(*bytes.first_chunk()?)),
            Self::Socket { port } => put_socket(out, bytes, port)?,
            Self::Mac => out.put_joined(b":", *bytes.first_chunk::<6>()?, Put::put_hex_byte),
            Self::Uuid { little_endian } => {
                let mut uuid: [u8; 16] = *bytes.first_chunk()?;
                out.put_joined(b"-", [0..4, 4..6, 6..8, 8..10, 10..16], |out, group| {
                    if little_endian && group.start < 8 {
                        uuid[group.clone()].reverse();
                    }
                    uuid[group].iter().for_each(|&byte| out.put_hex_byte(byte));
                });
            }
        }
        Some(())
    }
}

/// A `sockaddr_in` or a `sockaddr_in6`.
fn put_socket(out: &mut Vec<u8>, bytes: &[u8], with_port: bool) -> Option<()> {
    let (family, rest) = bytes.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    match u16::from_le_bytes(*family) {
        AF_INET => Address::Ipv4.put(out, rest)?,
        AF_INET6 if with_port => {
            out.push(b'[');
            Address::Ipv6.put(out, rest.get(4..)?)?;
            out.push(b']');
        }
        AF_INET6 => Address::Ipv6.put(out, rest.get(4..)?)?,
        _ => return None,
    }
    if with_port {
        out.push(b':');
        out.put_unsigned(u16::from_be_bytes(*port).into());
    }
    Some(())
}
