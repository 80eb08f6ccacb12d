//! Serves the rules of resctrl as a real file system, so that the shipped binary runs against them unchanged.

use super::rules::{Node, Refusal, Resctrl};
use anyhow::Result;
use fuser::{
    BackgroundSession, FileAttr, FileType, Filesystem, ReplyAttr, ReplyData, ReplyDirectory, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyWrite, Request,
};
use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

/// A function that is called after each change, before the system call that made it returns.
type Observer = Box<dyn FnMut(&Resctrl) + Send>;

pub struct Mounted {
    tree: Arc<Mutex<Resctrl>>,
    _session: BackgroundSession,
}

impl Mounted {
    pub fn new(at: &Path, tree: Resctrl, observer: impl FnMut(&Resctrl) + Send + 'static) -> Result<Mounted> {
        std::fs::create_dir_all(at)?;
        let (tree, paths) = (Arc::new(Mutex::new(tree)), vec![String::new()]);
        let server =
            Server { tree: Arc::clone(&tree), status: "ok".into(), paths, observer: Box::new(observer) };
        Ok(Mounted { tree, _session: fuser::spawn_mount2(server, at, &[])? })
    }

    pub fn now(&self) -> Resctrl {
        self.tree.lock().unwrap().clone()
    }
}

struct Server {
    tree: Arc<Mutex<Resctrl>>,
    status: String,
    /// Each file's path, at the index of its inode number less one.
    paths: Vec<String>,
    observer: Observer,
}

impl Server {
    fn path(&self, inode: u64, name: &OsStr) -> String {
        format!("{}/{}", self.paths[inode as usize - 1], name.display()).trim_matches('/').into()
    }

    fn look(&self, inode: u64) -> Option<Node> {
        self.tree.lock().unwrap().look(&self.paths[inode as usize - 1], &self.status)
    }

    fn attributes(&mut self, path: String) -> Option<FileAttr> {
        let index = self.paths.iter().position(|known| *known == path).unwrap_or(self.paths.len());
        self.paths.extend((index == self.paths.len()).then_some(path));
        let (ino, time) = (index as u64 + 1, UNIX_EPOCH);
        let kind =
            if let Node::Folder(_) = self.look(ino)? { FileType::Directory } else { FileType::RegularFile };
        let (size, blocks, uid, gid, rdev, flags) = Default::default();
        let (atime, mtime, ctime, crtime) = (time, time, time, time);
        Some(FileAttr {
            ino,
            size,
            blocks,
            atime,
            mtime,
            ctime,
            crtime,
            kind,
            perm: 0o755,
            nlink: 1,
            uid,
            gid,
            rdev,
            blksize: 4096,
            flags,
        })
    }

    fn change(&mut self, apply: impl FnOnce(&mut Resctrl) -> Result<(), Refusal>) -> Result<(), i32> {
        let mut tree = self.tree.lock().unwrap();
        let done = apply(&mut tree);
        (self.observer)(&tree);
        self.status = done.clone().err().map_or("ok".into(), |refusal| refusal.1);
        done.map_err(|refusal| refusal.0)
    }
}

impl Filesystem for Server {
    fn lookup(&mut self, _: &Request, parent: u64, name: &OsStr, reply: ReplyEntry) {
        match self.attributes(self.path(parent, name)) {
            Some(found) => reply.entry(&Duration::ZERO, &found, 0),
            None => reply.error(libc::ENOENT),
        }
    }

    fn getattr(&mut self, _: &Request, inode: u64, _: Option<u64>, reply: ReplyAttr) {
        match self.attributes(self.path(inode, "".as_ref())) {
            Some(found) => reply.attr(&Duration::ZERO, &found),
            None => reply.error(libc::ENOENT),
        }
    }

    fn open(&mut self, _: &Request, inode: u64, _: i32, reply: ReplyOpen) {
        self.tree.lock().unwrap().age(&self.paths[inode as usize - 1]);
        reply.opened(0, fuser::consts::FOPEN_DIRECT_IO);
    }

    fn read(
        &mut self,
        _: &Request,
        inode: u64,
        _: u64,
        offset: i64,
        size: u32,
        _: i32,
        _: Option<u64>,
        reply: ReplyData,
    ) {
        let Some(Node::File(text)) = self.look(inode) else { return reply.error(libc::ENODEV) };
        reply.data(&text.bytes().skip(offset as usize).take(size as usize).collect::<Vec<_>>());
    }

    fn readdir(&mut self, _: &Request, inode: u64, _: u64, offset: i64, mut reply: ReplyDirectory) {
        let Some(Node::Folder(names)) = self.look(inode) else { return reply.error(libc::ENOENT) };
        for (next, name) in (1..).zip(names).skip(offset as usize) {
            let found = self.attributes(self.path(inode, name.as_ref()));
            if found.is_some_and(|found| reply.add(found.ino, next, found.kind, name)) {
                break;
            }
        }
        reply.ok();
    }

    fn write(
        &mut self,
        _: &Request,
        inode: u64,
        _: u64,
        _: i64,
        data: &[u8],
        _: u32,
        _: i32,
        _: Option<u64>,
        reply: ReplyWrite,
    ) {
        let path = self.path(inode, "".as_ref());
        match self.change(|tree| tree.write(&path, &String::from_utf8_lossy(data))) {
            Ok(()) => reply.written(data.len() as u32),
            Err(number) => reply.error(number),
        }
    }

    fn mkdir(&mut self, request: &Request, parent: u64, name: &OsStr, _: u32, _: u32, reply: ReplyEntry) {
        let path = self.path(parent, name);
        match self.change(|tree| tree.make(&path)) {
            Ok(()) => self.lookup(request, parent, name, reply),
            Err(number) => reply.error(number),
        }
    }

    fn rmdir(&mut self, _: &Request, parent: u64, name: &OsStr, reply: ReplyEmpty) {
        let path = self.path(parent, name);
        match self.change(|tree| tree.remove(&path)) {
            Ok(()) => reply.ok(),
            Err(number) => reply.error(number),
        }
    }
}
