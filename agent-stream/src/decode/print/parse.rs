//! From the tokens of one argument to something that can be evaluated. `None` is C that needs more
//! than the record: a kernel variable or function, a statement, or an unknown constant.

use super::number::{COperator, CType, IntExpr, IntNode};
use super::text::{NameTable, TextExpr};
use super::token::{CToken, nesting, split_at_commas};
use super::visible;
use crate::decode::{Integer, c_type};
use crate::model::catalog::{Field, Type};

/// The greatest depth of an expression's tree. The kernel's deepest is near 40.
const MAX_DEPTH: usize = 128;

pub enum CTerm {
    Number(IntExpr),
    /// A string or an array, with its position in the event.
    Bytes(usize, Field),
    Text(TextExpr),
}

impl CTerm {
    pub fn number(self) -> Option<IntExpr> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }

    fn bytes(self) -> Option<Field> {
        if let Self::Bytes(_, field) = self { Some(field) } else { None }
    }

    pub fn text(self) -> Option<TextExpr> {
        Some(match self {
            Self::Text(text) => text,
            Self::Bytes(_, field) => TextExpr::Field(field),
            Self::Number(null) if null.as_constant() == Some(0) => {
                TextExpr::Literal(visible(b"(null)").into())
            }
            Self::Number(address) => TextExpr::Pointee { field: address.as_field()?, address },
        })
    }
}

pub fn argument(tokens: &[CToken], fields: &[Field]) -> Option<CTerm> {
    PrintParser { tokens: &[], fields, depth: 0 }.whole(tokens)
}

#[derive(Clone, Copy)]
struct PrintParser<'t, 'a> {
    tokens: &'t [CToken<'a>],
    fields: &'t [Field],
    depth: usize,
}

impl<'t, 'a> PrintParser<'t, 'a> {
    fn whole(&self, tokens: &'t [CToken<'a>]) -> Option<CTerm> {
        let mut inner = Self { tokens, ..*self };
        inner.conditional().filter(|_| inner.tokens.is_empty())
    }

    /// Counts a level of the tree being built.
    fn descend(&mut self) -> Option<()> {
        self.depth += 1;
        (self.depth < MAX_DEPTH).then_some(())
    }

    fn eat(&mut self, mark: &str) -> bool {
        let found = self.tokens.first() == Some(&CToken::Mark(mark));
        self.tokens = &self.tokens[usize::from(found)..];
        found
    }

    /// Takes what an opening bracket encloses, and the closing one.
    fn enclosed(&mut self) -> Option<&'t [CToken<'a>]> {
        let mut depth = 1;
        let end = self.tokens.iter().position(|token| {
            depth += nesting(token);
            depth == 0
        })?;
        let inside = &self.tokens[..end];
        self.tokens = &self.tokens[end + 1..];
        Some(inside)
    }

    fn conditional(&mut self) -> Option<CTerm> {
        self.descend()?;
        let first = self.binary(0)?;
        if !self.eat("?") {
            return Some(first);
        }
        let (condition, then) = (first.number()?, self.conditional()?);
        self.eat(":").then_some(())?;
        Some(match (then, self.conditional()?) {
            (CTerm::Number(then), CTerm::Number(otherwise)) => {
                CTerm::Number(condition.choose(then, otherwise))
            }
            (then, otherwise) => {
                CTerm::Text(TextExpr::Choice(condition, [then.text()?, otherwise.text()?].into()))
            }
        })
    }

    fn binary(&mut self, weaker: u8) -> Option<CTerm> {
        let mut left = self.unary()?;
        while let [CToken::Mark(mark), rest @ ..] = self.tokens
            && let Some((operator, precedence)) = COperator::parse(mark)
            && precedence > weaker
        {
            self.tokens = rest;
            self.descend()?;
            let right = self.binary(precedence)?.number()?;
            left = CTerm::Number(left.number()?.binary(operator, right)?);
        }
        Some(left)
    }

    fn unary(&mut self) -> Option<CTerm> {
        let (operator, constant) = match self.tokens.first()? {
            CToken::Mark("-") => (COperator::Subtract, 0),
            CToken::Mark("+") => (COperator::Add, 0),
            CToken::Mark("!") => (COperator::Equal, 0),
            CToken::Mark("~") => (COperator::BitXor, u64::MAX),
            _ => return self.indexed(),
        };
        self.tokens = &self.tokens[1..];
        self.descend()?;
        let operand = self.unary()?.number()?;
        IntExpr::constant(constant, CType::INT).binary(operator, operand).map(CTerm::Number)
    }

    fn indexed(&mut self) -> Option<CTerm> {
        let term = self.primary()?;
        if !self.eat("[") {
            return Some(term);
        }
        let inside = self.enclosed()?;
        let (field, index) = (term.bytes()?, self.whole(inside)?.number()?);
        let ty = match field.ty {
            Type::Array { element_size, signed } => {
                CType { width: 8 * element_size.min(8), signed }
            }
            _ => CType::INT,
        };
        Some(CTerm::Number(IntExpr {
            ty: ty.promoted(),
            node: IntNode::Element(field, index.into()),
        }))
    }

    fn primary(&mut self) -> Option<CTerm> {
        use CToken::{Mark, Word};
        let (term, rest) = match self.tokens {
            [Word("REC"), Mark("->"), Word(name), rest @ ..]
            | [Mark("("), Word("REC"), Mark(")"), Mark("->"), Word(name), rest @ ..] => {
                (self.field(name)?, rest)
            }
            [CToken::Number(bits, ty), rest @ ..] => {
                (CTerm::Number(IntExpr::constant(*bits, *ty)), rest)
            }
            [Word(truth @ ("true" | "false")), rest @ ..] => {
                (CTerm::Number(IntExpr::constant((*truth == "true").into(), CType::INT)), rest)
            }
            [CToken::Text(text), rest @ ..] => {
                (CTerm::Text(TextExpr::Literal(visible(text).into())), rest)
            }
            [Word(function), Mark("("), rest @ ..] => {
                self.tokens = rest;
                let inside = self.enclosed()?;
                return self.call(function, &split_at_commas(inside));
            }
            [Mark("("), rest @ ..] => {
                self.tokens = rest;
                let inside = self.enclosed()?;
                return match type_name(inside) {
                    Some(name) => self.cast(&name),
                    None => self.whole(inside),
                };
            }
            _ => return None,
        };
        self.tokens = rest;
        Some(term)
    }

    fn cast(&mut self, name: &str) -> Option<CTerm> {
        self.descend()?;
        let is_pointer = name.ends_with('*');
        Some(match (self.unary()?, integer_type(name)) {
            // Arithmetic or indexing would need the size of what is pointed at.
            (CTerm::Number(_), _) if is_pointer && name.contains("struct") => return None,
            (CTerm::Bytes(..), _)
                if is_pointer && !name.contains("char") && !name.contains("void") =>
            {
                return None;
            }
            (CTerm::Number(number), _) if name == "bool" => {
                CTerm::Number(number.binary(COperator::NotEqual, IntExpr::constant(0, CType::INT))?)
            }
            (CTerm::Number(number), Some(ty)) => CTerm::Number(number.cast(ty)),
            // An unknown typedef, such as `gfp_t`, is there to satisfy a static checker.
            (term, _) => term,
        })
    }

    fn field(&self, name: &str) -> Option<CTerm> {
        let (position, field) =
            self.fields.iter().enumerate().find(|(_, field)| field.name == name)?;
        Some(match Integer::of(field) {
            Some(integer) => CTerm::Number(IntExpr {
                ty: CType { width: integer.width(), signed: integer.signed }.promoted(),
                node: IntNode::Field(position, integer),
            }),
            None => CTerm::Bytes(position, field.clone()),
        })
    }

    fn call(&self, function: &str, arguments: &[&'t [CToken<'a>]]) -> Option<CTerm> {
        let number = |tokens| self.whole(tokens)?.number();
        let bytes = |tokens| self.whole(tokens)?.bytes();
        let size =
            |tokens| number(tokens)?.as_constant().filter(|size| matches!(size, 1 | 2 | 4 | 8));
        let length = |field| IntExpr { ty: CType::INT, node: IntNode::Length(field) };
        let getter = function.strip_prefix("__get_").map(|name| name.trim_start_matches("rel_"));
        Some(CTerm::Text(match (getter.unwrap_or(function), arguments) {
            ("str" | "dynamic_array", [[CToken::Word(name)]]) => return self.field(name),
            ("dynamic_array_len", [[CToken::Word(name)]]) => {
                return Some(CTerm::Number(length(self.field(name)?.bytes()?)));
            }
            ("bitmask" | "cpumask", [[CToken::Word(name)]]) => {
                TextExpr::Cpus(self.field(name)?.bytes()?)
            }
            ("__builtin_expect", [value, _]) => return self.whole(value),
            ("__trace_print_untrusted_str", [_, text, _]) => return self.whole(text),
            ("sizeof", [name]) => {
                let size = integer_type(&type_name(name)?)?.width / 8;
                return Some(CTerm::Number(IntExpr::constant(size.into(), CType::UNSIGNED_LONG)));
            }
            (
                "__print_flags" | "__print_flags_u64",
                [value, [CToken::Text(separator)], table @ ..],
            ) => {
                let mut table = self.table(table);
                table.retain(|(mask, _)| *mask != 0);
                TextExpr::Flags {
                    value: number(value)?,
                    separator: visible(separator).into(),
                    table,
                }
            }
            ("__print_symbolic" | "__print_symbolic_u64", [value, table @ ..]) => {
                TextExpr::Symbolic { value: number(value)?, table: self.table(table) }
            }
            ("__print_hex" | "__print_hex_str", [field, len]) => {
                let separator: &[u8] = if function == "__print_hex" { b" " } else { b"" };
                TextExpr::Hex { field: bytes(field)?, len: number(len)?, separator }
            }
            ("__print_array", [field, count, element_size]) => {
                let element_size = size(element_size)? as usize;
                TextExpr::Array { field: bytes(field)?, count: number(count)?, element_size }
            }
            ("__print_dynamic_array", [[CToken::Word(name)], element_size]) => {
                let (field, element_size) =
                    (self.field(name)?.bytes()?, size(element_size)? as usize);
                TextExpr::Array { count: length(field.clone()), field, element_size }
            }
            _ => return None,
        }))
    }

    /// An entry whose number is not known is left out, and its value then shows as a number.
    fn table(&self, entries: &[&'t [CToken<'a>]]) -> NameTable {
        let entry = |tokens: &&'t [CToken<'a>]| {
            let [CToken::Mark("{"), inside @ .., CToken::Mark("}")] = tokens else { return None };
            let [number, name, ..] = split_at_commas(inside)[..] else { return None };
            let CTerm::Text(TextExpr::Literal(name)) = self.whole(name)? else { return None };
            Some((self.whole(number)?.number()?.as_constant()?, name))
        };
        entries.iter().filter_map(entry).collect()
    }
}

/// The text of what a pair of parentheses holds, if that is a type.
fn type_name(tokens: &[CToken]) -> Option<String> {
    let words = tokens.iter().map(|token| match token {
        CToken::Word(word) | CToken::Mark(word @ "*") => Some(*word),
        _ => None,
    });
    let name = words.collect::<Option<Vec<_>>>()?.join(" ");
    let is_type = name.ends_with("_t") || name.ends_with('*') || c_type::integer(&name).is_some();
    is_type.then_some(name)
}

fn integer_type(name: &str) -> Option<CType> {
    c_type::integer(name).map(|(size, signed)| CType { width: 8 * size as u8, signed })
}
