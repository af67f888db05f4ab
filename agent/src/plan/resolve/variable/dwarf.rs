//! Finds the entries of variables, functions and types in DWARF.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use gimli::{AttributeValue as Attribute, DwAt, DwTag, Operation, Section, UnitOffset};

use super::Error;
use super::route::MAX_DEPTH;
use crate::host::elf::debug::Binary;
use crate::host::elf::dwarf::{DwarfReader, Loading, ReadMeter};

pub type DwarfEntry = gimli::DebuggingInformationEntry<DwarfReader>;
type DwarfUnit = gimli::Unit<DwarfReader>;

/// Refers to an entry by its unit's index and its offset there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ref(usize, UnitOffset);

struct UnitHeader {
    header: gimli::UnitHeader<DwarfReader>,
    is_shared: bool,
}

pub struct DebugInfo {
    dwarf: gimli::Dwarf<DwarfReader>,
    meter: Arc<ReadMeter>,
    headers: Vec<UnitHeader>,
    units: RefCell<HashMap<usize, Rc<DwarfUnit>>>,
    /// Caches types by qualified name, since each search reads every unit.
    pub named: RefCell<HashMap<String, Ref>>,
}

impl DebugInfo {
    pub fn load(binary: &Binary) -> Result<Option<Self>, Error> {
        let meter = Arc::default();
        let Some(dwarf) = binary.dwarf(&meter, Loading::OnDemand)? else { return Ok(None) };
        let mut headers = vec![];
        for (file, is_shared) in [(Some(&dwarf), false), (dwarf.sup(), true)] {
            let Some(file) = file else { continue };
            for header in file.units().chain(file.type_units()) {
                headers.push(UnitHeader { header: header?, is_shared });
            }
        }
        Ok(Some(Self {
            dwarf,
            meter,
            headers,
            units: RefCell::default(),
            named: RefCell::default(),
        }))
    }

    /// The variable or function that is at `address`, or failing that a declaration of `linked`.
    pub fn definition(
        &self,
        tag: DwTag,
        address: u64,
        linked: &[u8],
    ) -> Result<Option<Ref>, Error> {
        self.meter.refuel();
        let mut declaration = None;
        for index in self.likeliest_first(address) {
            let mut found = None;
            self.scan(
                index,
                |it| it == tag,
                |unit, entry| {
                    let at = Ref(index, entry.offset());
                    if self.address(index, unit, entry) == Some(address) {
                        found = found.or(Some(at));
                    } else if declaration.is_none() && entry.has_attr(gimli::DW_AT_external) {
                        let name = entry.attr_value(gimli::DW_AT_linkage_name);
                        let name = name.or_else(|| entry.attr_value(gimli::DW_AT_name));
                        let name = name.and_then(|it| self.file(index).attr_string(unit, it).ok());
                        declaration = name.is_some_and(|it| it.is(linked)).then_some(at);
                    }
                },
            )?;
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(declaration)
    }

    /// Every complete structure, class, union or typedef with this unqualified name.
    pub fn types_named(&self, name: &str) -> Result<Vec<Ref>, Error> {
        use gimli::{DW_TAG_class_type, DW_TAG_structure_type, DW_TAG_typedef, DW_TAG_union_type};
        let tags = [DW_TAG_structure_type, DW_TAG_class_type, DW_TAG_union_type, DW_TAG_typedef];
        let mut found = vec![];
        for index in 0..self.headers.len() {
            self.scan(
                index,
                |tag| tags.contains(&tag),
                |unit, entry| {
                    let own = entry.attr_value(gimli::DW_AT_name);
                    let own = own.and_then(|it| self.file(index).attr_string(unit, it).ok());
                    if own.is_some_and(|it| it.is(name.as_bytes()))
                        && !entry.has_attr(gimli::DW_AT_declaration)
                    {
                        found.push(Ref(index, entry.offset()));
                    }
                },
            )?;
        }
        Ok(found)
    }

    /// An entry's name after those of the namespaces and classes around it.
    pub fn qualified_name(&self, at @ Ref(index, offset): Ref) -> Result<String, Error> {
        let unit = self.unit(index)?;
        let (mut entries, mut path) = (unit.entries_raw(None)?, vec![]);
        while entries.next_offset() < offset {
            let here = Ref(index, entries.next_offset());
            let Some(layout) = entries.read_abbreviation()? else {
                path.pop();
                continue;
            };
            path.extend(layout.has_children().then_some(here));
            entries.skip_attributes(layout.attributes())?;
        }
        let names = path.into_iter().skip(1).chain([at]);
        let names = names.filter_map(|scope| self.name(scope, &self.entry(scope).ok()?));
        Ok(names.collect::<Vec<_>>().join("::"))
    }

    /// Most compilers write an address as it is, so a byte search finds its unit without parsing.
    fn likeliest_first(&self, address: u64) -> impl Iterator<Item = usize> {
        let places = self.dwarf.debug_info.reader().places_of(address.to_le_bytes());
        let likely =
            places.filter_map(|at| Some(self.at_offset(false, gimli::DebugInfoOffset(at))?.0));
        let mut seen = vec![false; self.headers.len()];
        likely.chain(0..seen.len()).filter(move |&it| !std::mem::replace(&mut seen[it], true))
    }

    fn scan(
        &self,
        index: usize,
        wanted: impl Fn(DwTag) -> bool,
        mut visit: impl FnMut(&DwarfUnit, &DwarfEntry),
    ) -> Result<(), Error> {
        let unit = self.file(index).unit(self.headers[index].header.clone())?;
        let mut entries = unit.entries_raw(None)?;
        let mut attributes = vec![];
        while !entries.is_empty() {
            let offset = entries.next_offset();
            let Some(layout) = entries.read_abbreviation()? else { continue };
            if wanted(layout.tag()) {
                entries.read_attributes(layout.attributes(), &mut attributes)?;
                visit(&unit, &DwarfEntry::new(layout.tag(), false, attributes.clone(), offset));
            } else {
                entries.skip_attributes(layout.attributes())?;
            }
        }
        Ok(())
    }

    fn address(&self, index: usize, unit: &DwarfUnit, entry: &DwarfEntry) -> Option<u64> {
        let file = self.file(index);
        if entry.tag() == gimli::DW_TAG_subprogram {
            return Some(file.die_ranges(unit, entry).ok()?.next().ok()??.begin);
        }
        let location = entry.attr(gimli::DW_AT_location)?.exprloc_value()?;
        let mut operations = location.operations(unit.encoding());
        match (operations.next().ok()??, operations.next().ok()?) {
            (Operation::Address { address }, None) => Some(address),
            (Operation::AddressIndex { index }, None) => file.address(unit, index).ok(),
            _ => None,
        }
    }

    fn file(&self, index: usize) -> &gimli::Dwarf<DwarfReader> {
        self.dwarf.sup().filter(|_| self.headers[index].is_shared).unwrap_or(&self.dwarf)
    }

    fn unit(&self, index: usize) -> Result<Rc<DwarfUnit>, Error> {
        if let Some(unit) = self.units.borrow().get(&index) {
            return Ok(unit.clone());
        }
        let unit = Rc::new(self.file(index).unit(self.headers[index].header.clone())?);
        self.units.borrow_mut().insert(index, unit.clone());
        Ok(unit)
    }

    pub fn file_and_unit(
        &self,
        at: Ref,
    ) -> Result<(&gimli::Dwarf<DwarfReader>, Rc<DwarfUnit>), Error> {
        Ok((self.file(at.0), self.unit(at.0)?))
    }

    /// The entry of the unit that another is in.
    pub fn root(&self, Ref(index, _): Ref) -> Result<Ref, Error> {
        Ok(Ref(index, self.unit(index)?.entries_raw(None)?.next_offset()))
    }

    /// Every unit, or only this entry's if together they are longer than `limit`.
    pub fn units_from(&self, Ref(own, _): Ref, limit: usize) -> std::ops::Range<usize> {
        let len = gimli::Reader::len(self.dwarf.debug_info.reader());
        if len <= limit { 0..self.headers.len() } else { own..own + 1 }
    }

    /// What an attribute refers to in each of a unit's entries with this tag.
    pub fn references_in(&self, index: usize, tag: DwTag, name: DwAt) -> Result<Vec<Ref>, Error> {
        self.meter.refuel();
        // A search of the whole file would otherwise keep every unit.
        self.units.borrow_mut().clear();
        let mut found = vec![];
        let visit = |_: &DwarfUnit, entry: &DwarfEntry| {
            found.extend(self.reference(Ref(index, entry.offset()), entry, name).ok().flatten());
        };
        self.scan(index, |it| it == tag, visit)?;
        Ok(found)
    }

    pub fn entry(&self, Ref(index, offset): Ref) -> Result<DwarfEntry, Error> {
        Ok(self.unit(index)?.entry(offset)?)
    }

    pub fn address_size(&self, Ref(index, _): Ref) -> u64 {
        self.headers[index].header.address_size().into()
    }

    pub fn children(&self, Ref(index, offset): Ref) -> Result<Vec<(Ref, DwarfEntry)>, Error> {
        let unit = self.unit(index)?;
        let mut tree = unit.entries_tree(Some(offset))?;
        let (mut nodes, mut children) = (tree.root()?.children(), vec![]);
        while let Some(node) = nodes.next()? {
            children.push((Ref(index, node.entry().offset()), node.entry().clone()));
        }
        Ok(children)
    }

    pub fn name(&self, at: Ref, entry: &DwarfEntry) -> Option<String> {
        self.text(at, entry, gimli::DW_AT_name)
    }

    pub fn text(&self, Ref(index, _): Ref, entry: &DwarfEntry, attribute: DwAt) -> Option<String> {
        let name = entry.attr_value(attribute)?;
        let name = self.file(index).attr_string(&*self.unit(index).ok()?, name).ok()?;
        Some(gimli::Reader::to_string_lossy(&name).ok()?.into_owned())
    }

    /// The type of a variable, parameter or function, which its declaration may be the one to give.
    pub fn type_of(&self, mut at: Ref) -> Result<Option<Ref>, Error> {
        for _ in 0..MAX_DEPTH {
            let entry = self.entry(at)?;
            if entry.has_attr(gimli::DW_AT_type) {
                return self.reference(at, &entry, gimli::DW_AT_type);
            }
            let origin = self.reference(at, &entry, gimli::DW_AT_abstract_origin)?;
            match origin.or(self.reference(at, &entry, gimli::DW_AT_specification)?) {
                Some(origin) => at = origin,
                None => break,
            }
        }
        Ok(None)
    }

    pub fn reference(
        &self,
        from: Ref,
        entry: &DwarfEntry,
        name: DwAt,
    ) -> Result<Option<Ref>, Error> {
        let Some(value) = entry.attr_value(name) else { return Ok(None) };
        let found = match value {
            Attribute::UnitRef(offset) => Some(Ref(from.0, offset)),
            Attribute::DebugInfoRef(offset) => {
                self.at_offset(self.headers[from.0].is_shared, offset)
            }
            Attribute::DebugInfoRefSup(offset) => self.at_offset(true, offset),
            Attribute::DebugTypesRef(wanted) => {
                self.headers.iter().enumerate().find_map(|(index, unit)| {
                    match unit.header.type_() {
                        gimli::UnitType::Type { type_signature, type_offset } => {
                            (type_signature == wanted).then_some(Ref(index, type_offset))
                        }
                        _ => None,
                    }
                })
            }
            _ => None,
        };
        found.map(Some).ok_or(Error::DanglingType)
    }

    fn at_offset(&self, is_shared: bool, offset: gimli::DebugInfoOffset) -> Option<Ref> {
        let start =
            |unit: &UnitHeader| unit.header.debug_info_offset().map_or(usize::MAX, |it| it.0);
        let after = self
            .headers
            .partition_point(|unit| (unit.is_shared, start(unit)) <= (is_shared, offset.0));
        let index = after.checked_sub(1).filter(|&it| self.headers[it].is_shared == is_shared)?;
        Some(Ref(index, offset.to_unit_offset(&self.headers[index].header)?))
    }
}
