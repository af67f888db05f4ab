//! From the tokens of one argument to something that can be evaluated. `None` is C that needs more
//! than the record: a kernel variable or function, a statement, or an unknown constant.

use super::number::{CType, Node, Number, Operator};
use super::text::{Table, Text};
use super::token::{Token, nesting, split_at_commas};
use super::visible;
use crate::decode::{Integer, c_type};
use crate::model::catalog::{Field, Type};

/// Of an expression's tree. The kernel's deepest is near 40.
const MAX_DEPTH: usize = 128;

pub enum Term {
    Number(Number),
    /// A string or an array, with its position in the event.
    Bytes(usize, Field),
    Text(Text),
}

impl Term {
    pub fn number(self) -> Option<Number> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }

    fn bytes(self) -> Option<Field> {
        if let Self::Bytes(_, field) = self { Some(field) } else { None }
    }

    pub fn text(self) -> Option<Text> {
        Some(match self {
            Self::Text(text) => text,
            Self::Bytes(_, field) => Text::Field(field),
            Self::Number(null) if null.as_constant() == Some(0) => {
                Text::Literal(visible(b"(null)").into())
            }
            Self::Number(address) => Text::Pointee { field: address.as_field()?, address },
        })
    }
}

pub fn argument(tokens: &[Token], fields: &[Field]) -> Option<Term> {
    Parser { tokens: &[], fields, depth: 0 }.whole(tokens)
}

#[derive(Clone, Copy)]
struct Parser<'t, 'a> {
    tokens: &'t [Token<'a>],
    fields: &'t [Field],
    depth: usize,
}

impl<'t, 'a> Parser<'t, 'a> {
    fn whole(&self, tokens: &'t [Token<'a>]) -> Option<Term> {
        let mut inner = Self { tokens, ..*self };
        inner.conditional().filter(|_| inner.tokens.is_empty())
    }

    /// Counts a level of the tree being built.
    fn descend(&mut self) -> Option<()> {
        self.depth += 1;
        (self.depth < MAX_DEPTH).then_some(())
    }

    fn eat(&mut self, mark: &str) -> bool {
        let found = self.tokens.first() == Some(&Token::Mark(mark));
        self.tokens = &self.tokens[usize::from(found)..];
        found
    }

    /// After an opening bracket: takes what it encloses, and its partner.
    fn enclosed(&mut self) -> Option<&'t [Token<'a>]> {
        let mut depth = 1;
        let end = self.tokens.iter().position(|token| {
            depth += nesting(token);
            depth == 0
        })?;
        let inside = &self.tokens[..end];
        self.tokens = &self.tokens[end + 1..];
        Some(inside)
    }

    fn conditional(&mut self) -> Option<Term> {
        self.descend()?;
        let first = self.binary(0)?;
        if !self.eat("?") {
            return Some(first);
        }
        let (condition, then) = (first.number()?, self.conditional()?);
        self.eat(":").then_some(())?;
        Some(match (then, self.conditional()?) {
            (Term::Number(then), Term::Number(otherwise)) => {
                Term::Number(condition.choose(then, otherwise))
            }
            (then, otherwise) => {
                Term::Text(Text::Choice(condition, [then.text()?, otherwise.text()?].into()))
            }
        })
    }

    fn binary(&mut self, weaker: u8) -> Option<Term> {
        let mut left = self.unary()?;
        while let [Token::Mark(mark), rest @ ..] = self.tokens
            && let Some((operator, precedence)) = Operator::parse(mark)
            && precedence > weaker
        {
            self.tokens = rest;
            self.descend()?;
            let right = self.binary(precedence)?.number()?;
            left = Term::Number(left.number()?.binary(operator, right)?);
        }
        Some(left)
    }

    fn unary(&mut self) -> Option<Term> {
        let (operator, constant) = match self.tokens.first()? {
            Token::Mark("-") => (Operator::Subtract, 0),
            Token::Mark("+") => (Operator::Add, 0),
            Token::Mark("!") => (Operator::Equal, 0),
            Token::Mark("~") => (Operator::BitXor, u64::MAX),
            _ => return self.indexed(),
        };
        self.tokens = &self.tokens[1..];
        self.descend()?;
        let operand = self.unary()?.number()?;
        Number::constant(constant, CType::INT).binary(operator, operand).map(Term::Number)
    }

    fn indexed(&mut self) -> Option<Term> {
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
        Some(Term::Number(Number { ty: ty.promoted(), node: Node::Element(field, index.into()) }))
    }

    fn primary(&mut self) -> Option<Term> {
        use Token::{Mark, Word};
        let (term, rest) = match self.tokens {
            [Word("REC"), Mark("->"), Word(name), rest @ ..]
            | [Mark("("), Word("REC"), Mark(")"), Mark("->"), Word(name), rest @ ..] => {
                (self.field(name)?, rest)
            }
            [Token::Number(bits, ty), rest @ ..] => {
                (Term::Number(Number::constant(*bits, *ty)), rest)
            }
            [Word(truth @ ("true" | "false")), rest @ ..] => {
                (Term::Number(Number::constant((*truth == "true").into(), CType::INT)), rest)
            }
            [Token::Text(text), rest @ ..] => {
                (Term::Text(Text::Literal(visible(text).into())), rest)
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

    fn cast(&mut self, name: &str) -> Option<Term> {
        self.descend()?;
        let is_pointer = name.ends_with('*');
        Some(match (self.unary()?, integer_type(name)) {
            // Arithmetic or indexing would need the size of what is pointed at.
            (Term::Number(_), _) if is_pointer && name.contains("struct") => return None,
            (Term::Bytes(..), _)
                if is_pointer && !name.contains("char") && !name.contains("void") =>
            {
                return None;
            }
            (Term::Number(number), _) if name == "bool" => {
                Term::Number(number.binary(Operator::NotEqual, Number::constant(0, CType::INT))?)
            }
            (Term::Number(number), Some(ty)) => Term::Number(number.cast(ty)),
            // An unknown typedef, such as `gfp_t`, is there to satisfy a static checker.
            (term, _) => term,
        })
    }

    fn field(&self, name: &str) -> Option<Term> {
        let (position, field) = self.fields.iter().enumerate().find(|(_, it)| it.name == name)?;
        Some(match Integer::of(field) {
            Some(integer) => Term::Number(Number {
                ty: CType { width: integer.width(), signed: integer.signed }.promoted(),
                node: Node::Field(position, integer),
            }),
            None => Term::Bytes(position, field.clone()),
        })
    }

    fn call(&self, function: &str, arguments: &[&'t [Token<'a>]]) -> Option<Term> {
        let number = |tokens| self.whole(tokens)?.number();
        let bytes = |tokens| self.whole(tokens)?.bytes();
        let size = |tokens| number(tokens)?.as_constant().filter(|it| matches!(it, 1 | 2 | 4 | 8));
        let length = |field| Number { ty: CType::INT, node: Node::Length(field) };
        let getter = function.strip_prefix("__get_").map(|it| it.trim_start_matches("rel_"));
        Some(Term::Text(match (getter.unwrap_or(function), arguments) {
            ("str" | "dynamic_array", [[Token::Word(name)]]) => return self.field(name),
            ("dynamic_array_len", [[Token::Word(name)]]) => {
                return Some(Term::Number(length(self.field(name)?.bytes()?)));
            }
            ("bitmask" | "cpumask", [[Token::Word(name)]]) => {
                Text::Cpus(self.field(name)?.bytes()?)
            }
            ("__builtin_expect", [value, _]) => return self.whole(value),
            ("__trace_print_untrusted_str", [_, text, _]) => return self.whole(text),
            ("sizeof", [name]) => {
                let size = integer_type(&type_name(name)?)?.width / 8;
                return Some(Term::Number(Number::constant(size.into(), CType::UNSIGNED_LONG)));
            }
            (
                "__print_flags" | "__print_flags_u64",
                [value, [Token::Text(separator)], table @ ..],
            ) => {
                let mut table = self.table(table);
                table.retain(|(mask, _)| *mask != 0);
                Text::Flags { value: number(value)?, separator: visible(separator).into(), table }
            }
            ("__print_symbolic" | "__print_symbolic_u64", [value, table @ ..]) => {
                Text::Symbolic { value: number(value)?, table: self.table(table) }
            }
            ("__print_hex" | "__print_hex_str", [field, len]) => {
                let separator: &[u8] = if function == "__print_hex" { b" " } else { b"" };
                Text::Hex { field: bytes(field)?, len: number(len)?, separator }
            }
            ("__print_array", [field, count, element_size]) => {
                let element_size = size(element_size)? as usize;
                Text::Array { field: bytes(field)?, count: number(count)?, element_size }
            }
            ("__print_dynamic_array", [[Token::Word(name)], element_size]) => {
                let (field, element_size) =
                    (self.field(name)?.bytes()?, size(element_size)? as usize);
                Text::Array { count: length(field.clone()), field, element_size }
            }
            _ => return None,
        }))
    }

    /// An entry whose number is not known is left out, and its value then shows as a number.
    fn table(&self, entries: &[&'t [Token<'a>]]) -> Table {
        let entry = |tokens: &&'t [Token<'a>]| {
            let [Token::Mark("{"), inside @ .., Token::Mark("}")] = tokens else { return None };
            let [number, name, ..] = split_at_commas(inside)[..] else { return None };
            let Term::Text(Text::Literal(name)) = self.whole(name)? else { return None };
            Some((self.whole(number)?.number()?.as_constant()?, name))
        };
        entries.iter().filter_map(entry).collect()
    }
}

/// The text of what a pair of parentheses holds, if that is a type.
fn type_name(tokens: &[Token]) -> Option<String> {
    let words = tokens.iter().map(|token| match token {
        Token::Word(word) | Token::Mark(word @ "*") => Some(*word),
        _ => None,
    });
    let name = words.collect::<Option<Vec<_>>>()?.join(" ");
    let is_type = name.ends_with("_t") || name.ends_with('*') || c_type::integer(&name).is_some();
    is_type.then_some(name)
}

fn integer_type(name: &str) -> Option<CType> {
    c_type::integer(name).map(|(size, signed)| CType { width: 8 * size as u8, signed })
}
